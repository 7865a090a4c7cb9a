//! Compiles a minion's pillar from trees. It reads nothing else, and gives a whole pillar or an error.
//!
//! Each [`Source`] has `top` files, which select the `sls` files to merge. Their templates can call
//! only the `functions` here.

mod functions;
mod queries;
mod roots;
mod sls;
#[cfg(test)]
mod tests;
mod top;

use std::cell::LazyCell;
use std::ops::Deref;
use std::sync::Arc;

use brine_wire::MinionId;
use brine_wire::limits::DEPTH;
pub use queries::{Get, Item, Keys, mask};
pub use roots::Roots;
use serde_json::{Map, Value, json};

use self::functions::Facts;
use crate::data;
use crate::render::Renderer;
use crate::target::Nodegroups;
use crate::template::{RenderError, Scope};
use crate::tree::LARGEST_BYTES;

/// The environments that share their top files: all of `pillar_roots`, or the git remotes.
#[derive(Clone, Default)]
pub struct Source {
    /// In the order in which they are merged.
    pub environments: Vec<(String, Arc<Renderer>)>,
}

/// The variables of a source's templates, which are made when the first is rendered.
type Variables<'a> = &'a dyn Deref<Target = Scope>;

/// Whom a pillar is for.
#[derive(Clone)]
pub struct Subject {
    pub id: MinionId,
    pub grains: Map<String, Value>,
    /// `pillarenv`: the only environment to use.
    pub environment: Option<String>,
}

/// A whole pillar, within the limits on size and depth. Only [`compile`] makes one.
pub struct Pillar {
    values: Map<String, Value>,
    json: String,
}

/// Why there is no pillar. It holds no part of one, and quotes no value.
#[derive(Debug, Clone, thiserror::Error)]
pub enum PillarError {
    #[error("{error}")]
    File { environment: String, error: RenderError },
    #[error("{0}")]
    Whole(String),
}

/// Later sources are laid over earlier ones, and see what those gave as `pillar`.
pub fn compile(
    sources: &[Source],
    mut subject: Subject,
    nodegroups: &Arc<Nodegroups>,
) -> Result<Pillar, PillarError> {
    if let Some(wanted) = &subject.environment
        && sources.iter().all(|source| source.environment(wanted).is_none())
    {
        return Err(PillarError::Whole(format!("there is no pillar environment `{wanted}`")));
    }
    subject.grains.insert("id".into(), subject.id.as_str().into());
    let (subject, mut values) = (Arc::new(subject), Map::new());
    for source in sources {
        let facts = Facts {
            subject: subject.clone(),
            pillar: values.clone(),
            nodegroups: nodegroups.clone(),
        };
        let facts = Arc::new(facts);
        let scope = LazyCell::new(|| facts.scope());
        for (environment, entries) in top::select(source, &facts, &scope)? {
            let mut files = sls::Files::new(source, &environment, &scope);
            absorb(&mut values, files.merge_all(&entries)?);
        }
    }
    Pillar::new(values)
}

/// What the user of a pillar should be told.
pub fn warning(pillar: &Map<String, Value>) -> Option<&'static str> {
    pillar.contains_key("resources").then_some(
        "the pillar has a `resources` key, which declares nothing: sources of resources come from \
         the minion's setting resource_sources, never from pillar",
    )
}

impl Source {
    fn environment(&self, wanted: &str) -> Option<&Renderer> {
        self.environments.iter().find(|(name, _)| name == wanted).map(|(_, renderer)| &**renderer)
    }
}

impl Facts {
    fn scope(self: &Arc<Self>) -> Scope {
        let Subject { id, grains, environment } = &*self.subject;
        let mut scope = Scope::new(self.clone());
        scope.set_map("grains", grains);
        scope.set_map("pillar", &self.pillar);
        scope.set("opts", &json!({"id": id.as_str(), "pillarenv": environment, "saltenv": null}));
        scope
    }
}

impl Pillar {
    fn new(values: Map<String, Value>) -> Result<Self, PillarError> {
        if values.values().any(|value| data::depth(value) >= DEPTH) {
            let why = format!("the pillar is nested deeper than the limit of {DEPTH} levels");
            return Err(PillarError::Whole(why));
        }
        match serde_json::to_string(&values) {
            Ok(json) if json.len() <= LARGEST_BYTES => Ok(Self { values, json }),
            _ => Err(PillarError::too_large()),
        }
    }

    pub fn values(&self) -> &Map<String, Value> {
        &self.values
    }

    pub fn into_values(self) -> Map<String, Value> {
        self.values
    }

    pub fn json_bytes(&self) -> usize {
        self.json.len()
    }

    pub fn into_json(self) -> String {
        self.json
    }
}

impl PillarError {
    fn file(environment: &str, error: RenderError) -> Self {
        Self::File { environment: environment.to_owned(), error: error.without_values() }
    }

    fn too_large() -> Self {
        Self::Whole("the pillar is larger than the limit of 64 MiB".into())
    }

    /// The place alone. A file's keys, and the cause, may tell of other minions.
    pub fn for_minion(&self) -> String {
        match self {
            Self::File { environment, error } => {
                format!("{} in the pillar environment {environment} has a fault", error.place())
            }
            Self::Whole(why) => why.clone(),
        }
    }
}

/// As [`merge`], without a copy where there is nothing to lay it on.
fn absorb(base: &mut Map<String, Value>, over: Map<String, Value>) {
    if base.is_empty() { *base = over } else { merge(base, &over) }
}

/// Lays `over` on `base`. Maps are merged at every depth, and all else is replaced.
fn merge(base: &mut Map<String, Value>, over: &Map<String, Value>) {
    for (key, new) in over {
        match (base.get_mut(key), new) {
            (Some(Value::Object(old)), Value::Object(new)) => merge(old, new),
            (Some(old), _) => *old = new.clone(),
            (None, _) => _ = base.insert(key.clone(), new.clone()),
        }
    }
}
