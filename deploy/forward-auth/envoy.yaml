# Envoy asks Tallygate about each call through HTTP ext_authz, then forwards it: envoy -c envoy.yaml
# It has never been run.
#
#   Clients     :8088
#   Tallygate   127.0.0.1:8080, started with --trusted-proxy 127.0.0.1
#   Your API    127.0.0.1:3000

static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8088}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: api
                # Adds the client's address to X-Forwarded-For.
                use_remote_address: true
                common_http_protocol_options:
                  headers_with_underscores_action: DROP_HEADER
                route_config:
                  request_headers_to_remove: [x-tallygate-hold]
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: api}
                http_filters:
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      # Envoy takes any 5xx for a failed check, so Tallygate's own 503 also ends up here.
                      status_on_error: {code: ServiceUnavailable}
                      # Host and Authorization are always sent. Add the product's `user_header`, and never X-Tallygate-Token.
                      allowed_headers:
                        patterns:
                          - exact: x-api-key
                          - exact: x-forwarded-for
                          - exact: origin
                          - exact: access-control-request-method
                      http_service:
                        # The timeout must outlast the longest delay that a leaky bucket gives.
                        server_uri: {uri: "http://127.0.0.1:8080", cluster: tallygate, timeout: 60s}
                        path_prefix: /v1/forward-auth
                        # Tallygate has the API key removed through x-envoy-auth-headers-to-remove.
                        authorization_response:
                          allowed_upstream_headers:
                            patterns:
                              - exact: x-tallygate-tenant
                          allowed_client_headers_on_success:
                            patterns:
                              - prefix: ratelimit
                              - prefix: x-ratelimit-
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: tallygate
      load_assignment:
        cluster_name: tallygate
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 8080}
    - name: api
      load_assignment:
        cluster_name: api
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 3000}
