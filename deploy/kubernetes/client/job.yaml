# One attack. The claim zoogate-work holds the images and the results; a restarted pod resumes the run.
apiVersion: batch/v1
kind: Job
metadata: { name: zoogate-attack }
spec:
  backoffLimit: 4
  podFailurePolicy:
    rules:
      - action: FailJob # Invalid input, or a spent budget.
        onExitCodes: { operator: In, values: [2, 3] }
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: attack
          image: zoogate:client
          args: [run, auto-score, --model=resnet18, --data=/work/images, --eps=4/255, --out=/work/run]
          env:
            - { name: ZOOGATE_ENDPOINT, value: "zoogate:50051" }
            - { name: ZOOGATE_KEY_FILE, value: /run/client/token }
            - { name: ZOOGATE_TLS_CA, value: /run/client/ca.crt }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: client, mountPath: /run/client, readOnly: true }
      volumes:
        - name: work
          persistentVolumeClaim: { claimName: zoogate-work }
        - name: client
          secret: { secretName: zoogate-client, defaultMode: 0440 }
