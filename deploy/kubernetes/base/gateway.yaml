# Two replicas that share one data directory. They need the secrets zoogate-tls and zoogate-ledger; see docs/deployment.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: zoogate-home }
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 20Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: zoogate }
spec:
  replicas: 2
  selector:
    matchLabels: { app: zoogate }
  template:
    metadata:
      labels: { app: zoogate }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gateway
          image: zoogate:cpu
          env:
            - name: ZOOGATE_LEDGER
              valueFrom:
                secretKeyRef: { name: zoogate-ledger, key: url }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /livez, port: metrics }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /livez, port: metrics }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /var/lib/zoogate }
            - { name: tls, mountPath: /run/tls, readOnly: true }
            - { name: scratch, mountPath: /tmp, subPath: tmp }
            - { name: scratch, mountPath: /home/zoogate, subPath: home }
      volumes:
        - name: home
          persistentVolumeClaim: { claimName: zoogate-home }
        - name: tls
          secret: { secretName: zoogate-tls, defaultMode: 0440 }
        - name: scratch
          emptyDir: {}
---
# Headless, so that a client resolves each replica, and balances its requests over them.
apiVersion: v1
kind: Service
metadata: { name: zoogate }
spec:
  clusterIP: None
  selector: { app: zoogate }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
