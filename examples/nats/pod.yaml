# A bot whose gate reads the records that a node beside it keeps. It needs Kubernetes 1.29 or later.
apiVersion: v1
kind: Pod
metadata:
  name: maker-0
spec:
  volumes:
    - {name: halts, emptyDir: {}}
    - {name: trust, configMap: {name: killswitch-trust}}  # The keys `controllers` and `ca.pem`
  initContainers:
    - name: killswitch-node
      image: your-image-with-killswitch  # Python, sh, awk and killswitch-orchestrator[nats]
      restartPolicy: Always
      command: [killswitch, node, --fleet, prod, --group, pods, --dir, /halts, --closed]
      args: [--broker, "tls://nats.example.com:4222", --controllers, /trust/controllers, --ca, /trust/ca.pem]
      env:
        - name: KILLSWITCH_NATS_PASSWORD
          valueFrom: {secretKeyRef: {name: killswitch-maker-0, key: password}}
        - name: KILLSWITCH_NODE_SECRET
          valueFrom: {secretKeyRef: {name: killswitch-maker-0, key: secret}}
      volumeMounts:
        - {name: halts, mountPath: /halts}
        - {name: trust, mountPath: /trust, readOnly: true}
      # The bot starts once the node has closed its gates.
      startupProbe:
        exec: {command: [test, -d, /halts/halts]}
        periodSeconds: 1
        failureThreshold: 60
  containers:
    - name: bot
      image: your-bot
      env:
        - {name: KILLSWITCH_DIR, value: /halts}
      volumeMounts:
        - {name: halts, mountPath: /halts, readOnly: true}
