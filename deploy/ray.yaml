# tensorferry on a Ray cluster: serve deploy deploy/ray.yaml
# With KubeRay, this text is the RayService's serveConfigV2. docs/ray.md explains it.

# Callers do not need Ray's own proxy, but KubeRay asks it on port 8000 whether a node is up.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
logging_config:
  enable_access_log: false

applications:
  - name: tensorferry
    import_path: tensorferry:ray_application
    route_prefix: /
    args:
      # These are paths on the head node. Ray reads them again only when this section changes,
      # so give each new version a new file name.
      archives:
        - /models/pose-1.0.mar
      key_file: /keys/key_file.json
      settings:
        grpc_inference_address: 0.0.0.0
        grpc_inference_port: 7070
        inference_address: http://0.0.0.0:7080  # KubeRay has 8080, for Ray's own metrics
        metrics_address: http://0.0.0.0:8082
    # Each model's default version is the deployment `pose`, and its others are `pose@1.0` and so on.
    # A replica takes one core. For more, give its deployment `ray_actor_options: {num_cpus: 4}`,
    # with `num_gpus` if it needs a GPU. It holds `max_ongoing_requests` calls at once, by default
    # twice the batch size, or 1 without batching. More keep it busier, but they wait behind any slow
    # call there, and fail if it dies. Calls through Ray's proxy pass the deployment `_frontend`,
    # whose `num_replicas` is 2. To override an archive's number of replicas:
    # deployments:
    #   - name: pose
    #     num_replicas: auto
    #     autoscaling_config:
    #       min_replicas: 2
    #       max_replicas: 8
    #       target_ongoing_requests: 2  # for each replica; give twice the batch size
