# A Ray cluster, and `kvrelay serve` on it. `kvrelay scale` asks for nodes, and Ray's autoscaler adds their pods.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kvrelay
spec:
  entrypoint: kvrelay serve --config /etc/kvrelay/cluster.yaml
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600  # time to read why a start failed
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no nodes here
      template:
        metadata:
          labels:
            kvrelay/serves: clients
        spec:
          terminationGracePeriodSeconds: 150
          enableServiceLinks: false  # or the Service kvrelay would set KVRELAY_PORT
          containers:
            - name: ray-head
              image: kvrelay
              # Only the head has the secrets. They reach the workers with each node's orders.
              envFrom:
                - secretRef: {name: kvrelay}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: http, containerPort: 8000}
                - {name: grpc, containerPort: 50051}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts:
                - {name: cluster-file, mountPath: /etc/kvrelay, readOnly: true}
              # These probe Ray, not /health: the job is submitted only once the pods are ready.
              readinessProbe: &head-probe
                exec:
                  command:
                    - sh
                    - -c
                    - >-
                      wget -q -T 2 -O /dev/null http://localhost:52365/api/local_raylet_healthz &&
                      wget -q -T 5 -O /dev/null http://localhost:8265/api/gcs_healthz
                timeoutSeconds: 10
                periodSeconds: 5
              livenessProbe:
                <<: *head-probe
                initialDelaySeconds: 60
                failureThreshold: 24
              lifecycle:
                preStop:  # live streams finish
                  exec:
                    command: [kvrelay, down, --config, /etc/kvrelay/cluster.yaml]
          volumes:
            - name: cluster-file
              configMap: {name: kvrelay}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 150
            enableServiceLinks: false
            containers:
              - name: ray-worker
                image: kvrelay
                # Nodes in one pod share a download and can use CUDA IPC. Between pods, KV goes over TCP.
                resources:
                  requests: {cpu: "16", memory: 96Gi, nvidia.com/gpu: 4}
                  limits: {cpu: "16", memory: 96Gi, nvidia.com/gpu: 4}
                readinessProbe: &worker-probe
                  exec:
                    command:
                      - sh
                      - -c
                      - wget -q -T 2 -O /dev/null http://localhost:52365/api/local_raylet_healthz
                  timeoutSeconds: 5
                  periodSeconds: 5
                livenessProbe:
                  <<: *worker-probe
                  initialDelaySeconds: 60
                  failureThreshold: 24
                lifecycle:
                  preStop:  # the pod's nodes drain, and Ray places them again once it has gone
                    exec:
                      command:
                        - sh
                        - -c
                        - |
                          nodes=$(pgrep -f 'kvrelay[.]launch[.]node_process') || exit 0
                          kill -TERM $nodes
                          for pid in $nodes; do tail --pid="$pid" -f /dev/null; done
