//! The `file.rename` state.

use anyhow::Result;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::{AbsolutePath, Access, PathAt, PathLock, SymlinkMode};
use brine_wire::value::json;
use serde::Deserialize;

use super::{prepare_path, report};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Rename {
    name: PathWithVariables,
    source: PathWithVariables,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    makedirs: bool,
}

/// A path in which `$NAME` and `${NAME}` are replaced, if the environment has that variable.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct PathWithVariables(AbsolutePath);

impl TryFrom<String> for PathWithVariables {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let mut parts = text.split('$');
        let mut path = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let bare = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let (name, rest) = braced.unwrap_or(part.split_at(bare.unwrap_or(part.len())));
            match std::env::var(name) {
                Ok(value) => path.extend([&*value, rest]),
                Err(_) => path.extend(["$", part]),
            }
        }
        path.try_into().map(Self)
    }
}

impl State<BlockingContext> for Rename {
    const NAME: &str = "file.rename";
    const HELP: &str = "Moves `source` to `name`, unless it is gone or `name` exists.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (name, source, link) = (self.name.0, self.source.0, SymlinkMode::NoFollow);
        let _lock = PathLock::acquire_all(context.host, &[&source, &name], link)?;
        let Some((from, _)) = PathAt::existing(&source, link)? else {
            return Ok(Outcome::unchanged(format!("{source} has already been moved")));
        };
        if let Some((existing, _)) = PathAt::existing(&name, link)?
            && (!self.force || existing.path() == from.path())
        {
            return Ok(Outcome::unchanged(format!("{name} exists, and is not overwritten")));
        }
        let mut changes = json!({});
        if !context.test {
            from.move_over(&prepare_path(&name, link, self.makedirs.then(Access::default))?)?;
            changes[&*name.to_string()] = source.to_string().into();
        }
        Ok(report(context, &source.to_string(), &format!("moved to {name}"), changes))
    }
}
