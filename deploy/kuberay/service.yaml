# The clients' address. The coordinator runs in the head pod.
apiVersion: v1
kind: Service
metadata:
  name: kvrelay
spec:
  selector:
    kvrelay/serves: clients
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
