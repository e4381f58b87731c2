# Three small web servers. On the `process` runtime a container is its command, run on this machine,
# and the image is only a label. `cargo xtask up` builds flyball-hello.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  replicas: 3
  selector:
    matchLabels:
      app: hello
  template:
    metadata:
      labels:
        app: hello
    spec:
      containers:
        - name: hello
          image: flyball-hello
          command: [flyball-hello]
          env:
            - name: VERSION
              value: v1
            - name: PORT
              value: "18080"
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: http
              containerPort: 18080
          readinessProbe:
            httpGet:
              port: http
            periodSeconds: 1
          resources:
            requests:
              cpu: 10m
              memory: 8Mi
