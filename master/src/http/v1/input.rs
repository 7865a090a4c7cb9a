//! Reads a request's parameters and body. An unknown name is refused, since a mistyped `tgt` would
//! otherwise select everything.

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::clock::Timestamp;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Map, Value, from_value, text};
use brine_wire::{Argument, Call};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

use super::failure::{Failure, Outcome};
use crate::api::typed::Paging;
use crate::inventory::history::parse_any_time;

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;

pub(super) struct InQuery<T>(pub(super) T);

pub(super) struct InPath<T>(pub(super) T);

/// A JSON object, whose integers may have any size.
pub(super) struct InBody<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for InQuery<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Outcome<Self> {
        let read = serde_urlencoded::from_str(parts.uri.query().unwrap_or_default());
        read.map(Self).map_err(|why| Failure::usage(format!("in the query: {why}")))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for InPath<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Outcome<Self> {
        let read = Path::<T>::from_request_parts(parts, state).await;
        read.map(|path| Self(path.0)).map_err(|why| Failure::usage(why.body_text()))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for InBody<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Outcome<Self> {
        let bytes = Bytes::from_request(request, state).await.map_err(Failure::usage)?;
        from_value(json_object(&bytes)?)
            .map(Self)
            .map_err(|why| Failure::usage(format!("in the body: {why}")))
    }
}

fn json_object(bytes: &[u8]) -> Outcome<Value> {
    let not_json =
        |why: &dyn std::fmt::Display| Failure::usage(format!("the body is not JSON: {why}"));
    let json = brine_runtime::text::decode(bytes).map_err(|why| not_json(&why))?;
    match text::parse(json).map_err(|why| not_json(&why))? {
        object if !object.is_object() => Err(Failure::usage("the body must be a JSON object")),
        object if object.depth() > brine_wire::limits::DEPTH => Err(Failure::invalid(format!(
            "the body is nested deeper than {} levels",
            brine_wire::limits::DEPTH
        ))),
        object => Ok(object),
    }
}

/// A header that must be visible ASCII, and not empty.
pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Outcome<Option<&'a str>> {
    let Some(value) = headers.get(name) else { return Ok(None) };
    let text = value.to_str().ok().filter(|text| !text.is_empty());
    text.map(Some).ok_or_else(|| Failure::invalid(format!("{name} must be ASCII, and not empty")))
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct TargetType(pub(super) TargetKind);

impl PartialSchema for TargetType {
    fn schema() -> RefOr<Schema> {
        use TargetKind::{
            Compound, Glob, Grain, GrainPcre, Ipcidr, List, Nodegroup, Pcre, Pillar, PillarPcre,
            Query,
        };
        let kinds = [
            Glob, Pcre, List, Grain, GrainPcre, Pillar, PillarPcre, Ipcidr, Nodegroup, Compound,
            Query,
        ];
        let names = kinds.map(|kind| kind.to_string());
        ObjectBuilder::new().schema_type(Type::String).enum_values(Some(names)).into()
    }
}

impl ToSchema for TargetType {}

/// A target of the inventory, which is compound by default, as it is for the runners.
pub(super) fn target(tgt: Option<String>, tgt_type: Option<TargetType>) -> TargetSpec {
    match tgt {
        Some(text) => TargetSpec::new(tgt_type.map_or(TargetKind::Compound, |it| it.0), text),
        None => TargetSpec::new(TargetKind::Compound, "*"),
    }
}

pub(super) fn limit(limit: Option<usize>) -> Outcome<usize> {
    match limit.unwrap_or(DEFAULT_LIMIT) {
        limit @ 1..=MAX_LIMIT => Ok(limit),
        _ => Err(Failure::usage(format!("limit must be from 1 to {MAX_LIMIT}"))),
    }
}

pub(super) fn paging(cursor: Option<String>, count: Option<usize>) -> Outcome<Paging> {
    Ok(Paging { cursor, limit: limit(count)? })
}

pub(super) fn time(text: Option<String>) -> Outcome<Option<Timestamp>> {
    Ok(text.as_deref().map(parse_any_time).transpose()?)
}

pub(super) fn jid(text: &str) -> Outcome<Jid> {
    text.parse::<Jid>().map_err(Failure::invalid)
}

/// Reads a name such as a minion's id.
pub(super) fn name<T: DeserializeOwned>(parameter: &str, text: String) -> Outcome<T> {
    from_value(Value::from(text)).map_err(|why| Failure::invalid(format!("{parameter}: {why}")))
}

/// Arguments are passed as they are: no text is read as YAML or as `name=value`.
pub(super) fn call(function: String, arg: Option<Vec<Value>>, kwarg: Option<Map>) -> Call {
    let keywords = kwarg.into_iter().flatten();
    Call {
        function,
        args: arg.into_iter().flatten().map(Argument::from).collect(),
        kwargs: keywords.map(|(name, value)| (name.into(), value.into())).collect(),
    }
}
