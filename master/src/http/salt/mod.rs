//! The routes of salt-api's `rest_cherrypy`, with its bodies, shapes and statuses.

mod answer;
mod calls;
mod clients;
mod events;
mod keys;
mod lowstate;
mod sessions;

use axum::Router;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{get, post};
use brine_wire::value::json;

use super::caller::{self, Caller};
use super::error::HttpError;
use super::files;
use super::settings::ApiSettings;
use super::state::Http;
use crate::api::status;
use crate::metrics;
use answer::Accept;

pub(super) fn routes(settings: &ApiSettings) -> Router<Http> {
    let routes = Router::new()
        .route("/", get(welcome).post(calls::call))
        .route("/run", post(calls::run))
        .route("/token", post(sessions::token))
        .route("/keys", get(keys::list).post(keys::generate))
        .route("/keys/{id}", get(keys::list))
        .route("/events", get(events::events))
        .route("/stats", get(stats));
    if !settings.enable_sessions {
        return routes;
    }
    routes
        .route("/login", get(sessions::prompt).post(sessions::login))
        .route("/logout", post(sessions::logout))
        .route("/minions", get(calls::minions).post(calls::start_jobs))
        .route("/minions/{id}", get(calls::minions))
        .route("/jobs", get(calls::jobs))
        .route("/jobs/{jid}", get(calls::job))
}

/// A browser gets the application, if there is one.
async fn welcome(State(http): State<Http>, headers: HeaderMap) -> Result<Response, HttpError> {
    let wants_page = caller::text(&headers, "accept").is_some_and(|it| it.contains("text/html"));
    if let Some(app) = http.settings.app.clone().filter(|_| wants_page) {
        return files::serve(app).await;
    }
    let answer = json!({"return": "Welcome", "clients": http.settings.clients});
    Ok(Accept::of(&headers)?.respond(&answer))
}

/// SaltGUI asks for this to learn whether its session has ended.
async fn stats(State(http): State<Http>, parts: Parts) -> Result<Response, HttpError> {
    if !http.settings.stats_disable_auth {
        Caller::required(&parts, &http).await?;
    }
    Ok(Accept::of(&parts.headers)?.respond(&json!({"Brine API": {
        "Server Version": brine_runtime::RELEASE,
        "Uptime": status::uptime(),
        "Total Requests": metrics::API_REQUESTS.get(),
    }})))
}
