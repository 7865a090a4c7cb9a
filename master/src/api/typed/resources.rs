//! Lists, finds and counts resources.

use anyhow::{Result, bail};
use brine_index::Claim;
use brine_matchers::{TargetKind, TargetSpec, first_step, value_at};
use brine_runtime::cli::UsageError;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::{NotFound, ReplySink};
use brine_wire::value::Map;
use brine_wire::{MinionId, ResourceType, Scope};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::page::{PageBuilder, Paging};
use crate::api::runners::Lossless;
use crate::query::fleet::{Resolver, TargetQuery, warn_of_conflicts};

/// Separates the id from the type in a page's key. No id has it, and it sorts first.
const SEPARATOR: char = '\0';

const COUNTS_PER_ITEM: usize = 1000;

/// The memory of a grain in `fields`, besides its name.
const FIELD_OVERHEAD: usize = 64;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Resource {
    pub(crate) id: String,
    pub(crate) r#type: String,
    /// The minion that manages it.
    pub(crate) minion: String,
    #[schema(value_type = Object)]
    pub(crate) grains: Lossless,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Count {
    /// The type, or the grain's value as text. Null counts those that do not have the grain.
    #[schema(required)]
    pub(crate) value: Option<String>,
    pub(crate) count: u64,
}

impl Resource {
    fn new(id: &str, Scope { minion, rtype }: &Scope, grains: Map) -> Self {
        let (r#type, minion) = (rtype.to_string(), minion.to_string());
        Self { id: id.into(), r#type, minion, grains: Lossless(grains.into()) }
    }
}

/// Parses a target of the inventory. Minions are excluded unless it names them with `T@minion`, or
/// is a query.
pub(in crate::api) async fn query(spec: &TargetSpec, resolver: &Resolver) -> Result<TargetQuery> {
    let query = TargetQuery::evaluate(spec, resolver).await?.including_per_host();
    // No id is empty, so only `T@minion` can name this one.
    match spec.kind == TargetKind::Query || query.target.names("", &ResourceType::minion()) {
        true => Ok(query),
        false => query.and("not T@minion"),
    }
}

/// The one claim on `type:id`, or that of `minion`.
pub(in crate::api) async fn find(
    rtype: ResourceType,
    id: String,
    minion: Option<MinionId>,
    resolver: &Resolver,
) -> Result<Option<Claim>> {
    let (finder, name) = (resolver.clone(), format!("{rtype}:{id}"));
    let mut claims = blocking(move || finder.find(&rtype, &id)).await?;
    claims.retain(|(scope, _)| minion.as_ref().is_none_or(|minion| *minion == scope.minion));
    if resolver.collector_status(true).sort_by_priority(&mut claims, |(scope, _)| scope) {
        claims.truncate(1);
    }
    if claims.len() > 1 {
        let minions = Vec::from_iter(claims.iter().map(|(scope, _)| scope.minion.as_str()));
        bail!(Ambiguous(format!(
            "{name} is claimed by {}; choose with minion=ID",
            minions.join(" and ")
        )));
    }
    Ok(claims.pop())
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Ambiguous(String);

pub(super) async fn get(
    rtype: ResourceType,
    id: String,
    minion: Option<MinionId>,
    resolver: &Resolver,
) -> Result<Resource> {
    let absent = NotFound(format!("there is no {rtype} {id:?}"));
    let claim = find(rtype, id.clone(), minion, resolver).await.map_err(|error| {
        error.downcast().map_or_else(|other| other, |Ambiguous(why)| UsageError(why).into())
    });
    let (scope, grains) = claim?.ok_or(absent)?;
    Ok(Resource::new(&id, &scope, grains))
}

pub(super) async fn list(
    target: &TargetSpec,
    fields: Option<Vec<String>>,
    paging: Paging,
    resolver: &Resolver,
    sink: ReplySink,
) -> Result<()> {
    let mut page = PageBuilder::new(paging)?;
    let mut resolved = query(target, resolver).await?.resolve_records(&sink).await?;
    let read = move || {
        let after = page.after.as_deref().and_then(|key| key.split(SEPARATOR).next());
        // One more than the page holds shows whether another page follows.
        resolved.keep_first(after.unwrap_or_default(), page.limit + 1)?;
        resolved.for_each_record(|scope, record| {
            let mut grains = record.grains(&scope.rtype);
            let mut bytes = record.packed.len();
            if let Some(fields) = &fields {
                (grains, bytes) = pick(&grains, fields);
            }
            let key = format!("{}{SEPARATOR}{}", record.id, scope.rtype);
            page.offer(key, bytes, Resource::new(record.id, scope, grains));
            Ok(())
        })?;
        anyhow::Ok((page.finish(|_, resource| resource), resolved))
    };
    let (page, resolved) = blocking(read).await?;
    warn_of_conflicts(resolved, &sink).await?;
    sink.send(page).await
}

/// The grains at these paths, which are null where there is none, and their size.
fn pick(grains: &Map, fields: &[String]) -> (Map, usize) {
    let (mut picked, mut bytes) = (Map::new(), 0);
    for name in fields {
        let (key, path) = first_step(name);
        let value = grains.get(key).and_then(|top| value_at(top, path)).unwrap_or_default();
        bytes += FIELD_OVERHEAD + name.len() + value.to_string().len();
        picked.insert(name.clone(), value.into_owned());
    }
    (picked, bytes)
}

pub(super) async fn count(
    target: &TargetSpec,
    by: Option<String>,
    resolver: &Resolver,
    sink: ReplySink,
) -> Result<()> {
    let query = query(target, resolver).await?;
    let Some(grain) = by else {
        let types = query.count(&sink).await?.into_iter();
        let counts = types.map(|(rtype, count)| Count { value: Some(rtype.to_string()), count });
        return sink.send(Vec::from_iter(counts)).await;
    };
    let resolved = query.resolve_records(&sink).await?;
    let found = blocking(move || resolved.count_by_grain(&grain)).await?;
    let mut counts = Vec::with_capacity(COUNTS_PER_ITEM);
    for (value, count) in found.values {
        counts.push(Count { value: Some(value), count });
        if counts.len() == COUNTS_PER_ITEM {
            sink.send(std::mem::take(&mut counts)).await?;
        }
    }
    counts.extend((found.missing > 0).then_some(Count { value: None, count: found.missing }));
    sink.send(counts).await
}
