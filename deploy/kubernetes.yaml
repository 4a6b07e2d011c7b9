# Untested: this has not been applied to a cluster. It needs Kubernetes 1.29 or later.
#
# An order service with both sidecars. Its callers come in through the guard, and its own calls to
# a payment API go out through the proxy. Replace the two images, and make the secret:
#   kubectl create secret generic orders-keys --from-file=store=FILE_WITH_THE_POSTGRES_URL
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-stormless
data:
  stormless.toml: |
    [[upstream]]
    name = "payments"
    url = "https://payments.example/v1"
    listen = "127.0.0.1:7400"

    [[upstream.endpoint]]
    method = "POST"
    path = "/charges"
    effect = "charges a card"
    owner = "orders team"
    safety = "key"
    key = { header = "Idempotency-Key", retention = "24h", scope = "account", concurrent = "excluded" }
    on_unknown = "look the charge up by its key"
    policy = { deadline = "10s", attempt_timeout = "3s" }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 2
  selector:
    matchLabels: { app: orders }
  template:
    metadata:
      labels: { app: orders }
    spec:
      # The service drains first, and then each sidecar for up to 30 s.
      terminationGracePeriodSeconds: 100
      # With `restartPolicy: Always` these start before the service, and stop after it.
      initContainers:
        - name: proxy
          image: stormless
          restartPolicy: Always
          args: [proxy, --config=/etc/stormless/stormless.toml, "--admin=0.0.0.0:7401", --log-format=json]
          volumeMounts:
            - { name: stormless, mountPath: /etc/stormless, readOnly: true }
          startupProbe:
            httpGet: { path: /healthz, port: 7401 }
            periodSeconds: 1
            failureThreshold: 30
          securityContext: &confined
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
        - name: guard
          image: stormless
          restartPolicy: Always
          args:
            - guard
            - --upstream=http://127.0.0.1:8080
            - --listen=0.0.0.0:7500
            - --admin=0.0.0.0:7501
            - --service-keepalive=off
            - --log-format=json
          env:
            # Replicas must share one store, so it cannot be SQLite.
            - name: STORMLESS_STORE
              valueFrom:
                secretKeyRef: { name: orders-keys, key: store }
          # A restart would not bring the store back, so this one leaves the store out.
          startupProbe:
            httpGet: { path: /healthz, port: 7501 }
            periodSeconds: 1
            failureThreshold: 30
          # Takes a pod that cannot reach the store out of the Service. If the store itself is down,
          # that is every pod, so leave this out where reads must go on without it.
          readinessProbe:
            httpGet: { path: /readyz, port: 7501 }
            periodSeconds: 2
            timeoutSeconds: 6
            failureThreshold: 3
          securityContext: *confined
      containers:
        # It listens on 127.0.0.1:8080, so that no caller gets past the guard. It must finish its
        # requests on SIGTERM, or their keys are left unknown.
        - name: orders
          image: orders
          env:
            - { name: PAYMENTS_URL, value: "http://127.0.0.1:7400" }
      volumes:
        - name: stormless
          configMap: { name: orders-stormless }
---
apiVersion: v1
kind: Service
metadata:
  name: orders
spec:
  selector: { app: orders }
  ports:
    - { name: http, port: 80, targetPort: 7500 }
