# Needs the KubeRay operator, 1.6 or later, and the image of ../Dockerfile in a registry.
#   kubectl create secret generic kvrelay --from-literal=KVRELAY_CLUSTER_TOKEN=... \
#     --from-literal=KVRELAY_API_KEY=... --from-literal=KVRELAY_ADMIN_KEY=... --from-literal=HF_TOKEN=...
#   kubectl apply -k deploy/kuberay
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rayjob.yaml
  - service.yaml
images:
  - name: kvrelay
    newName: registry.example.com/kvrelay
    newTag: 0.1.0
configMapGenerator:
  - name: kvrelay
    files: [cluster.yaml]
generatorOptions:
  disableNameSuffixHash: true  # Kustomize would not put the new name into a RayJob
