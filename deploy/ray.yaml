# tensorferry on a Ray cluster: serve deploy deploy/ray.yaml
# With KubeRay, this text is the RayService's serveConfigV2. docs/ray.md explains it.

proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8080
grpc_options:
  port: 7070
  grpc_servicer_functions:
    - tensorferry.ray_servicer
logging_config:
  enable_access_log: false

# Only one: TorchServe's callers name no application, so Ray could not choose among several.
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
    # Each model is a deployment. To override the archive's number of replicas:
    # deployments:
    #   - name: pose
    #     num_replicas: auto
    #     autoscaling_config:
    #       min_replicas: 2
    #       max_replicas: 8
    #       target_ongoing_requests: 2  # for each replica; give twice the batch size
