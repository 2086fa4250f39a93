# Runs "weft check" on four pods. Substitute your own image and command.
#
#   kubectl create secret generic weft --from-file=secret=<(openssl rand -hex 32)
#   kubectl apply -f job.yaml
#   kubectl logs -f -l job-name=weft,batch.kubernetes.io/job-completion-index=0
apiVersion: v1
kind: Service
metadata:
  name: weft
spec:
  # A headless Service gives each pod a name in the DNS: weft-0.weft and so on.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: weft
---
apiVersion: batch/v1
kind: Job
metadata:
  name: weft
spec:
  completionMode: Indexed
  # These two and WEFT_SIZE are the number of ranks.
  completions: 4
  parallelism: 4
  # elastic.yaml has a job that replaces its failed pods.
  backoffLimit: 0
  template:
    spec:
      subdomain: weft
      restartPolicy: Never
      containers:
        - name: rank
          image: registry.example.com/weft:latest
          command: ["weft", "check"]
          env:
            - name: WEFT_SIZE
              value: "4"
            - name: WEFT_COORDINATOR
              value: "weft-0.weft:7400"
            - name: WEFT_START_TIMEOUT
              value: "10m"
            - name: WEFT_SECRET
              valueFrom:
                secretKeyRef:
                  name: weft
                  key: secret
          resources:
            requests:
              cpu: "2"
