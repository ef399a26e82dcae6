use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

/// Calls one listener, with one bearer token or none.
#[derive(Clone)]
pub struct Client {
    pub url: String,
    token: Option<String>,
    http: reqwest::Client,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// Null if the body is not JSON.
    pub json: Value,
}

impl Reply {
    pub async fn of(request: RequestBuilder) -> Self {
        Self::try_of(request).await.unwrap()
    }

    pub async fn try_of(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let text = response.text().await?;
        Ok(Self { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text })
    }

    /// The body of a success.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!((200..300).contains(&self.status), "{}: {}", self.status, self.text);
        self.json
    }

    /// Asserts a problem with this status whose text has `cause`.
    #[track_caller]
    pub fn problem(&self, status: u16, cause: &str) {
        assert_eq!(
            (self.status, self.header("content-type")),
            (status, Some("application/problem+json")),
            "{}",
            self.text
        );
        assert!(self.text.contains(cause), "`{cause}` is not in {}", self.text);
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl Client {
    pub fn new(url: &str) -> Self {
        let http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        Self { url: url.into(), token: None, http: http.timeout(std::time::Duration::from_secs(120)).build().unwrap() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: Some(token.into()), ..self.clone() }
    }

    pub fn without_token(&self) -> Self {
        Self { token: None, ..self.clone() }
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let request = self.http.request(Method::from_bytes(method.as_bytes()).unwrap(), format!("{}{path}", self.url));
        self.token.iter().fold(request, RequestBuilder::bearer_auth)
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::of(self.request("GET", path)).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        Reply::of(self.request("DELETE", path)).await
    }

    pub async fn put(&self, path: &str, body: Value) -> Reply {
        Reply::of(self.request("PUT", path).json(&body)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        Reply::of(self.request("POST", path).json(&body)).await
    }

    pub async fn patch(&self, path: &str, body: Value) -> Reply {
        Reply::of(self.request("PATCH", path).json(&body)).await
    }

    /// Makes a tenant on an existing plan, and gives the secret of a new key of it.
    pub async fn tenant(&self, id: &str, plan: &str) -> String {
        self.put(&format!("/v1/tenants/{id}"), json!({"plan": plan})).await.ok();
        self.key(id, json!({})).await.1
    }

    /// Makes a plan with these limits and a tenant on it, both named `id`, and gives a key's secret.
    pub async fn tenant_with_limits(&self, id: &str, limits: Value) -> String {
        self.put(&format!("/v1/plans/{id}"), json!({"limits": limits})).await.ok();
        self.tenant(id, id).await
    }

    /// A new key's id and secret.
    pub async fn key(&self, tenant: &str, fields: Value) -> (String, String) {
        let key = self.post(&format!("/v1/tenants/{tenant}/keys"), fields).await.ok();
        (key["id"].as_str().unwrap().into(), key["secret"].as_str().unwrap().into())
    }

    pub async fn check(&self, check: Value) -> Value {
        self.post("/v1/check", check).await.ok()
    }

    /// The verdict's code for a plain call with this credential.
    pub async fn code(&self, credential: &str) -> String {
        self.check(json!({"credential": credential})).await["code"].as_str().unwrap().into()
    }

    pub async fn usage(&self, tenant: &str) -> Value {
        self.get(&format!("/v1/tenants/{tenant}/usage")).await.ok()
    }

    pub async fn limits(&self, tenant: &str) -> Value {
        self.get(&format!("/v1/tenants/{tenant}/limits")).await.ok()
    }
}
