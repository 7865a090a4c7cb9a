//! Compiles a minion's pillar from trees. It reads nothing else, and gives a whole pillar or an error.
//!
//! Each [`Source`] has `top` files, which select the `sls` files to merge. Their templates can call
//! only the `functions` here.

mod functions;
mod layers;
mod queries;
mod roots;
mod secrets;
mod sls;
#[cfg(test)]
mod tests;
mod top;

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use brine_wire::MinionId;
use brine_wire::pillar::Span;
use brine_wire::value::{Map, text};
pub use queries::{Get, Item, Keys, MASK, mask};
pub use roots::Roots;
pub use secrets::secrets_at;

use self::functions::Facts;
use self::layers::{Layer, Node};
use crate::render::Renderer;
use crate::target::Nodegroups;
use crate::template::{RenderError, Scope};
use crate::tree::LARGEST_BYTES;

const RESOURCES: &str = "resources";
const ABOUT_RESOURCES: &str = "the pillar has a `resources` key, which declares nothing: sources of \
    resources come from the minion's setting resource_sources, never from pillar";

/// The environments that share their top files: all of `pillar_roots`, or the git remotes.
#[derive(Clone, Default)]
pub struct Source {
    /// In the order in which they are merged.
    pub environments: Vec<(String, Arc<Renderer>)>,
    /// Which remote and commit it is, for errors.
    pub origin: Option<String>,
}

/// The variables of a source's templates, which are made when the first is rendered.
type Variables<'a> = &'a dyn Deref<Target = Scope>;

/// Whom a pillar is for.
#[derive(Clone)]
pub struct Subject {
    pub id: MinionId,
    pub grains: Map,
    /// `pillarenv`: the only environment to use.
    pub environment: Option<String>,
}

/// A whole pillar, within the limits on size and depth. Only [`compile`] makes one.
pub struct Pillar {
    json: String,
    has_resources: bool,
    secrets: Vec<Span>,
}

/// Why there is no pillar. It holds no part of one, and quotes no value.
#[derive(Debug, Clone, thiserror::Error)]
pub enum PillarError {
    #[error("{origin}{error}")]
    File { origin: String, environment: String, error: Box<RenderError> },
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
    top::ensure_any(sources, subject.environment.as_deref())?;
    subject.grains.insert("id", subject.id.as_str().into());
    let (subject, mut stack) = (Arc::new(subject), Vec::new());
    let mut secrets = BTreeSet::new();
    for source in sources {
        let facts = Facts {
            subject: subject.clone(),
            pillar: layers::merge(&stack)?.to_map(),
            nodegroups: nodegroups.clone(),
        };
        let facts = Arc::new(facts);
        let scope = LazyCell::new(|| facts.scope());
        let named = |error: PillarError| error.within(source);
        let mut own = Vec::new();
        for (environment, entries) in top::select(source, &facts, &scope).map_err(named)? {
            let mut files = sls::Files::new(source, &environment, &scope);
            own.append(&mut files.load_all(&entries).map_err(named)?);
            secrets.append(&mut files.secrets);
        }
        stack.push(Layer::Stack(own));
    }
    Pillar::new(&layers::merge(&stack)?, &secrets)
}

/// What the user of a pillar should be told.
pub fn warning(pillar: &Map) -> Option<&'static str> {
    pillar.contains_key(RESOURCES).then_some(ABOUT_RESOURCES)
}

impl Source {
    fn environment(&self, wanted: &str) -> Option<&Renderer> {
        self.environments.iter().find(|(name, _)| name == wanted).map(|(_, renderer)| &**renderer)
    }
}

impl Facts {
    fn scope(self: &Arc<Self>) -> Scope {
        let mut scope = Scope::new(self.clone());
        scope.set_map("grains", &self.subject.grains);
        scope.set_map("pillar", &self.pillar);
        scope.set_map("opts", &self.settings());
        scope
    }
}

impl Pillar {
    fn new(merged: &Node<'_>, secrets: &BTreeSet<String>) -> Result<Self, PillarError> {
        let mut json = String::new();
        merged.encode(&mut json);
        if json.len() > LARGEST_BYTES {
            return Err(PillarError::too_large());
        }
        Ok(Self {
            secrets: secrets::spans(&json, secrets),
            json,
            has_resources: merged.has(RESOURCES),
        })
    }

    /// As [`warning`].
    pub fn warning(&self) -> Option<&'static str> {
        self.has_resources.then_some(ABOUT_RESOURCES)
    }

    pub fn into_values(self) -> Map {
        text::decode_map(self.json).expect("it was encoded from a map")
    }

    /// Where its JSON has the values that gpg decrypted.
    pub fn secret_spans(&self) -> &[Span] {
        &self.secrets
    }

    pub fn secrets(&self) -> Vec<String> {
        secrets_at(self.json.as_bytes(), &self.secrets)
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
        let (environment, error) = (environment.to_owned(), error.without_values().into());
        Self::File { origin: String::new(), environment, error }
    }

    fn within(mut self, source: &Source) -> Self {
        if let (Self::File { origin, .. }, Some(remote)) = (&mut self, &source.origin) {
            *origin = format!("{remote}: ");
        }
        self
    }

    fn too_large() -> Self {
        Self::Whole("the pillar is larger than the limit of 64 MiB".into())
    }

    /// The place alone. A file's keys, and the cause, may tell of other minions.
    pub fn for_minion(&self) -> String {
        match self {
            Self::File { environment, error, .. } => {
                format!("{} in the pillar environment {environment} has a fault", error.place())
            }
            Self::Whole(why) => why.clone(),
        }
    }
}
