//! `/v1/resources`.

use axum::extract::State;
use serde::Deserialize;
use utoipa::IntoParams;

use super::answer::{self, List, Listed, Paged, send};
use super::failure::Outcome;
use super::input::{self, InPath, InQuery, TargetType};
use crate::api::typed::{Count, Resource, Typed};
use crate::http::caller::Caller;
use crate::http::state::Http;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListParameters {
    /// By default, every resource. Minions are listed only for `T@minion`, or for a query.
    #[param(example = "T@vm and G@site:oslo")]
    tgt: Option<String>,
    /// `compound` by default.
    #[param(inline)]
    tgt_type: Option<TargetType>,
    /// The grains to give, with commas between them, such as `site,owner:team`. By default, all.
    fields: Option<String>,
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 10000, default = 100)]
    limit: Option<usize>,
}

/// Lists the resources that a target selects, by id and then by type.
#[utoipa::path(
    get, path = "/v1/resources", tag = "inventory", params(ListParameters),
    responses((status = 200, description = "One page.", body = Paged<Resource>))
)]
pub(super) async fn list_resources(
    State(http): State<Http>,
    caller: Caller,
    InQuery(query): InQuery<ListParameters>,
) -> Outcome {
    let request = Typed::Resources {
        target: input::target(query.tgt, query.tgt_type),
        fields: query.fields.map(|names| names.split(',').map(|it| it.trim().into()).collect()),
        paging: input::paging(query.cursor, query.limit)?,
    };
    answer::page::<Resource>(send(&http, &caller, request)).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct CountParameters {
    /// By default, every resource. Minions are counted only for `T@minion`, or for a query.
    tgt: Option<String>,
    /// `compound` by default.
    #[param(inline)]
    tgt_type: Option<TargetType>,
    /// A grain, such as `owner:team`. By default they are counted by type.
    by: Option<String>,
}

/// Counts the resources that a target selects.
#[utoipa::path(
    get, path = "/v1/counts", tag = "inventory", params(CountParameters),
    responses((status = 200, description = "The counts, by value.", body = Listed<Count>))
)]
pub(super) async fn count_resources(
    State(http): State<Http>,
    caller: Caller,
    InQuery(query): InQuery<CountParameters>,
) -> Outcome {
    let request = Typed::Counts { target: input::target(query.tgt, query.tgt_type), by: query.by };
    answer::document(&http, &caller, send(&http, &caller, request), List::<Count>::default()).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Claimant {
    /// Whose grains to give, if several minions claim the resource.
    minion: Option<String>,
}

/// Gives one resource, or with the type `minion` one minion.
#[utoipa::path(
    get, path = "/v1/resources/{type}/{id}", tag = "inventory",
    params(
        ("type" = String, Path),
        ("id" = String, Path, description = "A slash in it is written `%2F`."),
        Claimant
    ),
    responses((status = 200, description = "The resource.", body = Resource))
)]
pub(super) async fn get_resource(
    State(http): State<Http>,
    caller: Caller,
    InPath((rtype, id)): InPath<(String, String)>,
    InQuery(query): InQuery<Claimant>,
) -> Outcome {
    let minion = query.minion.map(|id| input::name("minion", id)).transpose()?;
    let request = Typed::Resource { rtype: input::name("type", rtype)?, id, minion };
    Ok(answer::json(answer::only::<Resource>(send(&http, &caller, request)).await?.0))
}
