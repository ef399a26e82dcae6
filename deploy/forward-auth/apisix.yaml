# APISIX asks Tallygate about each call, then forwards it. This is conf/apisix.yaml for standalone mode;
# the same route can be sent to the Admin API. It has never been run.
#
#   Tallygate   127.0.0.1:8080, started with --trusted-proxy 127.0.0.1
#   Your API    127.0.0.1:3000

routes:
  - id: api
    uri: /*
    upstream:
      type: roundrobin
      nodes:
        "127.0.0.1:3000": 1
    plugins:
      proxy-rewrite:
        headers:
          remove: [X-Tallygate-Hold, X_Tallygate_Tenant, X-Tallygate_Tenant, X_Tallygate-Tenant]
      forward-auth:
        uri: http://127.0.0.1:8080/v1/forward-auth
        # In milliseconds. It must outlast the longest delay that a leaky bucket gives.
        timeout: 60000
        status_on_error: 503
        # Only these reach Tallygate. Add the product's `user_header`, and never X-Tallygate-Token.
        request_headers: [Authorization, X-API-Key, Origin, Access-Control-Request-Method]
        # These replace the client's. Tallygate repeats the credentials that may go on.
        upstream_headers: [X-Tallygate-Tenant, Authorization, X-API-Key]
        client_headers:
          - Content-Type
          - Retry-After
          - WWW-Authenticate
          - RateLimit
          - RateLimit-Policy
          - X-RateLimit-Limit
          - X-RateLimit-Remaining
          - X-RateLimit-Reset
          - Access-Control-Allow-Origin
          - Access-Control-Expose-Headers
#END
