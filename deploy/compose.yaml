# A gateway with TLS, its ledger in PostgreSQL, and Prometheus. docs/deployment.md has the steps.
name: zoogate

services:
  gateway:
    build: { context: .., dockerfile: deploy/Dockerfile, target: cpu }
    image: zoogate:cpu
    environment:
      ZOOGATE_LEDGER: postgresql://zoogate@ledger/zoogate
      PGPASSWORD: ${LEDGER_PASSWORD:?Set LEDGER_PASSWORD}
    ports: ["50051:50051"]
    volumes:
      - home:/var/lib/zoogate
      - ${TLS_DIR:?Set TLS_DIR to the directory of tls.crt and tls.key}:/run/tls:ro
    depends_on:
      ledger: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s
    stop_grace_period: 40s
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  ledger:
    image: postgres:17
    environment:
      POSTGRES_USER: zoogate
      POSTGRES_PASSWORD: ${LEDGER_PASSWORD:?Set LEDGER_PASSWORD}
    volumes: ["ledger:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=zoogate]
      interval: 5s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro", "metrics:/prometheus"]
    restart: unless-stopped

volumes: { home: {}, ledger: {}, metrics: {} }
