# Traefik asks Tallygate about each call, then forwards it. This is dynamic configuration for the file provider:
#
#   traefik --entrypoints.web.address=127.0.0.1:8088 --providers.file.filename=traefik-dynamic.yml \
#     --global.checknewversion=false --global.sendanonymoususage=false
#
#   Tallygate   127.0.0.1:8080, started with --trusted-proxy 127.0.0.1
#   Your API    127.0.0.1:3000

http:
  routers:
    api:
      rule: PathPrefix(`/`)
      middlewares: [tallygate-headers, tallygate]
      service: api

  middlewares:
    # An empty value removes the client's header. The token picks the product, so it is a checker's or empty.
    tallygate-headers:
      headers:
        customRequestHeaders:
          X-Tallygate-Token: ""
          X-Tallygate-Proxy: ""
          X-Tallygate-Hold: ""
          X_Tallygate_Tenant: ""
          X-Tallygate_Tenant: ""
          X_Tallygate-Tenant: ""
    tallygate:
      forwardAuth:
        address: http://127.0.0.1:8080/v1/forward-auth
        trustForwardHeader: false
        # These replace the client's. Tallygate repeats the credentials that may go on.
        authResponseHeaders: [X-Tallygate-Tenant, Authorization, X-API-Key]

  services:
    api:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
