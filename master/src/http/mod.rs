//! The HTTP API. Routes reach the master only through a [`Client`], so each passes its one decision.

mod body;
mod caller;
mod enabled;
mod error;
mod files;
mod guard;
mod hook;
mod listener;
mod oidc;
mod salt;
mod settings;
mod state;
mod stream;
pub(crate) mod tunnel;
mod uploads;
mod v1;
mod webhooks;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::{Router, middleware};
use brine_http::{Certificate, Server};
pub(crate) use listener::limits;
pub(crate) use settings::ApiSettings;

use crate::api::{Client, status};
use error::HttpError;
use state::Http;
use uploads::Uploads;

/// The API, listening but not yet answering.
pub(crate) struct Api {
    server: Server,
    settings: Arc<ApiSettings>,
    endpoint: Endpoint,
}

/// Where the API is, and the certificate that it presents there.
#[derive(Clone)]
pub(crate) struct Endpoint {
    address: SocketAddr,
    certificate: Option<Certificate>,
}

impl Api {
    pub(crate) fn new(mut server: Server, settings: ApiSettings, pki: &Path) -> Result<Self> {
        let mut endpoint = Endpoint { address: server.address()?, certificate: None };
        if !settings.disable_ssl {
            let certificate = listener::certificate(&settings, endpoint.address, pki)?;
            server = server.with_tls(&certificate)?;
            endpoint.certificate = Some(certificate);
        } else if !endpoint.address.ip().is_loopback() {
            tracing::warn!("disable_ssl is set, so passwords and tokens reach the API unencrypted");
        }
        let is_public = !endpoint.address.ip().is_loopback() && settings.authorized_ips.is_empty();
        if settings.webhook_disable_auth && is_public {
            tracing::warn!(
                "webhook_disable_auth is set, so anyone who reaches the API can trigger the reactions \
                 to hooks; see webhooks and authorized_ips"
            );
        }
        endpoint.announce();
        Ok(Self { server, settings: settings.into(), endpoint })
    }

    pub(crate) fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }

    pub(crate) async fn serve(self, client: Client) {
        let http = Http { client, settings: self.settings };
        // The guard is outside the routes' own router, so that it can change the path.
        let guard =
            middleware::from_fn_with_state((http.clone(), Uploads::default()), guard::guard);
        let routes: Router = routes(&http).layer(DefaultBodyLimit::disable()).with_state(http);
        self.server.serve(Router::new().fallback_service(routes).layer(guard)).await;
    }
}

impl Endpoint {
    /// Reads the certificate's files again. Returns false if they cannot be used.
    pub(crate) fn reload_certificate(&self) -> bool {
        match self.certificate.as_ref().map(Certificate::reload) {
            Some(Ok(())) => self.announce(),
            Some(Err(error)) => {
                tracing::error!("the API keeps its certificate: {error:#}");
                return false;
            }
            None => {}
        }
        true
    }

    fn announce(&self) {
        let scheme = if self.certificate.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", self.address);
        match &self.certificate {
            Some(it) => tracing::info!(
                "the API is at {url}, with the certificate {}, whose SHA-256 fingerprint is {}",
                it.path().display(),
                it.fingerprint()
            ),
            None => tracing::info!("the API is at {url}"),
        }
        status::record_api(url, self.certificate.as_ref().map(Certificate::fingerprint));
    }
}

fn routes(http: &Http) -> Router<Http> {
    Router::new()
        .merge(salt::routes(&http.settings))
        .merge(oidc::routes())
        .merge(v1::routes())
        .merge(tunnel::routes())
        .merge(hook::routes(&http.settings))
        .merge(files::routes(&http.settings))
        .fallback(async || HttpError::not_found("there is no such route"))
        .method_not_allowed_fallback(async || {
            let why = "this route does not take that method";
            HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "usage", why)
        })
}
