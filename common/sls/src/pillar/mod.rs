//! Compiles a minion's pillar from file trees. It returns a complete pillar or an error.
//!
//! Each [`Source`] has `top` files, which select the `sls` files to merge. Their templates can call
//! only the `functions` of this module, and read no other file, unless the caller supplies `code`.

mod code;
mod files;
mod functions;
mod layers;
mod queries;
mod roots;
mod rules;
mod secrets;
mod sls;
#[cfg(test)]
mod tests;
mod top;

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context as _;
use brine_wire::MinionId;
use brine_wire::minion::pillar::Span;
use brine_wire::minion::resource_states::ResourceName;
use brine_wire::value::{Map, text};
pub use code::{ExtPillar, PillarCode};
pub use functions::PillarContext;
pub use queries::{Get, Item, Keys, mask};
pub use roots::Roots;
pub use rules::Rules;
pub use secrets::secrets_at;

use brine_matchers::Nodegroups;

use self::layers::{Layer, Node};
use crate::render::Renderer;
use crate::template::{RenderError, Scope};
use crate::tree::MAX_BYTES;

const RESOURCES: &str = "resources";
const RESOURCES_WARNING: &str = "the pillar has a `resources` key, which declares nothing: sources of \
    resources come from the minion's setting resource_sources, never from pillar";

/// A set of environments that share their top files: all of `pillar_roots`, or the git remotes.
#[derive(Clone, Default)]
pub struct Source {
    /// In merge order.
    pub environments: Vec<(String, Arc<Renderer>)>,
    /// The remote and commit, for error messages.
    pub origin: Option<String>,
}

/// One step of a compilation.
#[derive(Clone)]
pub enum Stage {
    Files(Source),
    Module(ExtPillar),
}

/// A source's template variables, built lazily on the first render.
type Variables<'a> = &'a dyn Deref<Target = Scope>;

/// The minion or the resource that a pillar is compiled for.
#[derive(Clone)]
pub struct Subject {
    pub id: MinionId,
    pub grains: Map,
    /// `pillarenv`: the only environment to use.
    pub environment: Option<String>,
    pub resource: Option<ResourceName>,
}

impl Subject {
    pub fn minion(id: MinionId, grains: Map, environment: Option<String>) -> Self {
        Self { id, grains, environment, resource: None }
    }

    /// Its `id` is `type:id`. Any minion can list a resource under any id, so the plain id would
    /// get it whatever a file gives to the minion of that id. Nobody has accepted that id either,
    /// so it is escaped for the files that put it in YAML, a target or a path.
    pub fn resource(
        name: ResourceName,
        mut grains: Map,
        environment: Option<String>,
    ) -> anyhow::Result<Self> {
        grains.insert("resource_type", name.rtype.as_str().into());
        let id = format!("{}:{}", escaped(name.rtype.as_str()), escaped(&name.id));
        let id = id
            .parse::<MinionId>()
            .with_context(|| format!("{name} is too long to have a pillar"))?;
        Ok(Self { id, grains, environment, resource: Some(name) })
    }
}

/// Writes each character but letters, digits, `.`, `_` and `-` as a URL would.
fn escaped(name: &str) -> String {
    let mut text = String::new();
    for character in name.chars() {
        if character.is_alphanumeric() || "._-".contains(character) {
            text.push(character);
        } else {
            text.extend(character.to_string().bytes().map(|byte| format!("%{byte:02X}")));
        }
    }
    text
}

/// A complete pillar, within the size and depth limits. Only [`compile`] makes one.
pub struct Pillar {
    json: String,
    has_resources: bool,
    secrets: Vec<Span>,
}

/// Why compilation failed. It holds no partial pillar, and quotes no value.
#[derive(Debug, Clone, thiserror::Error)]
pub enum PillarError {
    #[error("{origin}{error}")]
    File {
        origin: String,
        environment: String,
        error: Box<RenderError>,
        /// The source asked for code, and there was none to run it.
        needs_python: bool,
    },
    #[error("{what} failed: {problem}")]
    Code { what: String, problem: String },
    #[error("{0}")]
    General(String),
}

/// Compiles the pillar. Later stages override earlier ones, and see their result as `pillar`.
pub fn compile(
    stages: &[Stage],
    mut subject: Subject,
    nodegroups: &Arc<Nodegroups>,
    rules: &Rules,
    code: Option<&Arc<dyn PillarCode>>,
) -> Result<Pillar, PillarError> {
    let sources = Vec::from_iter(stages.iter().filter_map(Stage::source).cloned());
    // A module may serve any environment, unless there are files that say which exist.
    let has_only_modules =
        sources.len() < stages.len() && sources.iter().all(|it| it.environments.is_empty());
    if let Some(wanted) = &subject.environment
        && !has_only_modules
        && sources.iter().all(|source| source.environment(wanted).is_none())
    {
        return Err(PillarError::General(format!("there is no pillar environment `{wanted}`")));
    }
    top::ensure_top_exists(&sources, subject.environment.as_deref(), &rules.top)?;
    subject.grains.insert("id", subject.id.as_str().into());
    let (subject, mut stack) = (Arc::new(subject), Vec::new());
    let mut secrets = BTreeSet::new();
    for (number, stage) in (0..).zip(stages) {
        let context = PillarContext {
            stage: number,
            was_refused: Default::default(),
            subject: subject.clone(),
            pillar: layers::merge(&stack, rules.merging)?.to_map(),
            nodegroups: nodegroups.clone(),
            sources: sources.clone(),
        };
        let context = Arc::new(context);
        let source = match stage {
            Stage::Files(source) => source,
            // Only a top file gives a resource anything.
            Stage::Module(_) if subject.resource.is_some() => continue,
            Stage::Module(module) => {
                module.apply(&context, code, &mut stack)?;
                continue;
            }
        };
        let scope = LazyCell::new(|| context.scope(code.cloned(), true));
        let with_origin = |error: PillarError| error.with_origin(source, &context);
        let mut own = Vec::new();
        let selected = top::select(source, &context, &scope, rules).map_err(with_origin)?;
        for (environment, entries) in selected {
            let mut files = sls::SlsFiles::new(source, &environment, &scope, rules);
            own.append(&mut files.load_all(&entries).map_err(with_origin)?);
            secrets.append(&mut files.secrets);
        }
        stack.push(Layer::Stack(own));
    }
    Pillar::new(&layers::merge(&stack, rules.merging)?, &secrets)
}

/// A warning to show if the pillar has a `resources` key.
pub fn warning(pillar: &Map) -> Option<&'static str> {
    pillar.contains_key(RESOURCES).then_some(RESOURCES_WARNING)
}

impl Stage {
    fn source(&self) -> Option<&Source> {
        match self {
            Self::Files(source) => Some(source),
            Self::Module(_) => None,
        }
    }
}

impl Source {
    fn environment(&self, wanted: &str) -> Option<&Renderer> {
        self.environments.iter().find(|(name, _)| name == wanted).map(|(_, renderer)| &**renderer)
    }
}

impl Pillar {
    fn new(merged: &Node<'_>, secrets: &BTreeSet<String>) -> Result<Self, PillarError> {
        let mut json = String::new();
        merged.encode(&mut json);
        if json.len() > MAX_BYTES {
            return Err(PillarError::too_large());
        }
        Ok(Self {
            secrets: secrets::spans(&json, secrets),
            json,
            has_resources: merged.has(RESOURCES),
        })
    }

    /// Like the free function [`warning`], without decoding the pillar.
    pub fn warning(&self) -> Option<&'static str> {
        self.has_resources.then_some(RESOURCES_WARNING)
    }

    pub fn into_values(self) -> Map {
        text::decode_map(self.json).expect("it was encoded from a map")
    }

    /// The positions in the JSON of the values that gpg decrypted.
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
        Self::File { origin: String::new(), environment, error, needs_python: false }
    }

    fn with_origin(mut self, source: &Source, context: &PillarContext) -> Self {
        if let Self::File { origin, needs_python, .. } = &mut self {
            *origin = source.origin.iter().map(|remote| format!("{remote}: ")).collect();
            *needs_python = context.was_refused.load(Ordering::Relaxed);
        }
        self
    }

    fn too_large() -> Self {
        Self::General("the pillar is larger than the limit of 64 MiB".into())
    }

    /// The error with only its location. The cause and the file's keys may reveal other minions'
    /// data.
    pub fn for_minion(&self) -> String {
        match self {
            Self::File { environment, error, needs_python, .. } => {
                let (location, hint) = (error.location(), ", and may need `pillar_python: true`");
                let hint = if *needs_python { hint } else { "" };
                format!("{location} in the pillar environment {environment} has an error{hint}")
            }
            Self::Code { what, .. } => format!("{what} has an error"),
            Self::General(why) => why.clone(),
        }
    }
}
