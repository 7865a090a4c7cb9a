//! The routes under `/v1`, and their description in OpenAPI.

mod answer;
mod audit;
mod changes;
mod events;
mod failure;
mod input;
mod jobs;
mod resources;
mod runners;
mod runs;
mod sql;
mod whoami;

use axum::Router;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use utoipa::OpenApi;
use utoipa::openapi::security::{
    ApiKey, ApiKeyValue, Http as Scheme, HttpAuthScheme, SecurityScheme,
};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::state::Http;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Brine",
        description = "Every answer holds only what the caller's rules admit. A token comes from \
            `brine-run token.create`, or from `POST /login`.\n\nA list is read by passing each \
            page's `next` as `cursor`, until it is null. A large answer is streamed with one item \
            on each line. If it fails midway, its last line is an `Error`, the JSON is left open \
            and the connection is closed."
    ),
    components(schemas(failure::ErrorBody)),
    security(("bearer" = []), ("header" = []))
)]
struct Description;

pub(super) fn routes() -> Router<Http> {
    let (router, mut description) = OpenApiRouter::with_openapi(Description::openapi())
        .routes(routes!(whoami::whoami))
        .routes(routes!(resources::list_resources))
        .routes(routes!(resources::count_resources))
        .routes(routes!(resources::get_resource))
        .routes(routes!(sql::run_query))
        .routes(routes!(sql::get_schema))
        .routes(routes!(changes::list_changes))
        .routes(routes!(changes::follow_changes))
        .routes(routes!(jobs::list_jobs, jobs::start_job))
        .routes(routes!(jobs::get_job))
        .routes(routes!(jobs::list_returns))
        .routes(routes!(jobs::follow_returns))
        .routes(routes!(jobs::cancel_job))
        .routes(routes!(runs::list_runs, runs::start_run))
        .routes(routes!(runs::get_run))
        .routes(routes!(runs::follow_run))
        .routes(routes!(runs::pause_run))
        .routes(routes!(runs::resume_run))
        .routes(routes!(runs::cancel_run))
        .routes(routes!(events::list_events))
        .routes(routes!(events::follow_events))
        .routes(routes!(audit::list_audit))
        .routes(routes!(runners::list_runners))
        .routes(routes!(runners::run_runner))
        .split_for_parts();
    add_common_parts(&mut description);
    let json = Bytes::from(description.to_json().expect("the description is JSON"));
    let serve = move || std::future::ready(([(CONTENT_TYPE, answer::JSON)], json.clone()));
    router.route("/v1/openapi.json", get(serve))
}

/// Adds the ways to send a token, and the errors that every operation can give.
fn add_common_parts(description: &mut utoipa::openapi::OpenApi) {
    let components = description.components.get_or_insert_default();
    components
        .add_security_scheme("bearer", SecurityScheme::Http(Scheme::new(HttpAuthScheme::Bearer)));
    let header = ApiKey::Header(ApiKeyValue::new("X-Auth-Token"));
    components.add_security_scheme("header", SecurityScheme::ApiKey(header));
    let errors = [("4XX", "The request was refused."), ("5XX", "The master could not answer.")];
    for path in description.paths.paths.values_mut() {
        for operation in path.get.iter_mut().chain(&mut path.post) {
            for (statuses, meaning) in errors {
                let body = Content::new(Some(Ref::from_schema_name("Error")));
                let response =
                    ResponseBuilder::new().description(meaning).content(answer::JSON, body);
                operation.responses.responses.insert(statuses.into(), response.build().into());
            }
        }
    }
}
