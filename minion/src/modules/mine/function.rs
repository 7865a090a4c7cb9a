//! One mine function: the call that produces an entry's value, and who may read it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::{Nodegroups, Target, TargetKind, TargetSpec};
use brine_runtime::config::Shown;
use brine_runtime::settings;
use brine_sls::data::text;
use brine_wire::minion::mine::{MineEntry, MineTarget};
use brine_wire::value::{Map, Value, text};
use brine_wire::{Argument, Call};
use serde::Deserialize;

use super::definitions::Definitions;
use crate::client::CallOrigin;
use crate::exec::{CallContext, pillar};

settings! {
    pub(crate) struct MineSettings {
        /// The functions whose returns are stored in the mine, each with its arguments. The pillar
        /// can add others.
        mine_functions: Definitions = Definitions::default(),
        /// Minutes between runs of `mine_functions`.
        mine_interval: Minutes = Minutes(Duration::from_secs(3600)),
        /// Whether the daemon runs `mine_functions` automatically.
        mine_enabled: bool = true,
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Minutes(pub(super) Duration);

impl TryFrom<f64> for Minutes {
    type Error = &'static str;

    fn try_from(minutes: f64) -> Result<Self, Self::Error> {
        let length = Duration::try_from_secs_f64(minutes * 60.0).ok();
        length.filter(|length| !length.is_zero()).map(Self).ok_or("expected minutes above 0")
    }
}

impl Shown for Minutes {
    fn shown(&self) -> String {
        (self.0.as_secs_f64() / 60.0).to_string()
    }
}

/// Builds a call from a definition. A map supplies keyword arguments, including a map inside a
/// list.
pub(super) fn call(name: &str, definition: Value) -> Result<Call> {
    let (mut args, mut keywords) = (Vec::new(), Map::new());
    match definition {
        Value::Null => {}
        Value::Object(all) => keywords = all,
        Value::Array(members) => members.into_iter().for_each(|member| match member {
            Value::Object(more) => keywords.extend(more),
            value => args.push(value.into()),
        }),
        _ => bail!("expected a list or a map of arguments, or [] for none"),
    }
    let kwargs = keywords.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    Ok(Call { function: name.to_owned(), args, kwargs })
}

#[derive(Debug, Clone)]
pub(super) struct MineFunction {
    pub(super) call: Call,
    pub(super) readers: Option<MineTarget>,
    /// Whether the return may contain secrets.
    unmask: bool,
}

impl MineFunction {
    /// Parses the value of `name` in `mine_functions`.
    pub(super) fn from_definition(name: &str, definition: &Value) -> Result<Self> {
        Self::new(call(name, definition.clone())?)
    }

    /// Extracts the mine's own keywords from a call whose function is the entry's name.
    pub(super) fn new(mut call: Call) -> Result<Self> {
        let mut take = |keyword: &str| {
            let index = call.kwargs.iter().position(|(name, _)| name == keyword)?;
            Some(call.kwargs.remove(index).1)
        };
        let [function, tgt, tgt_type] =
            ["mine_function", "allow_tgt", "allow_tgt_type"].map(&mut take);
        // A function that accepts any keyword would hide the typo, and every minion could read its
        // return.
        if let Some((name, _)) = call.kwargs.iter().find(|(name, _)| name.starts_with("allow_t")) {
            bail!("unknown argument `{name}`; use `allow_tgt` and `allow_tgt_type`");
        }
        ensure!(tgt.is_some() || tgt_type.is_none(), "`allow_tgt_type` needs `allow_tgt`");
        let readers = tgt.map(|tgt| readers(&tgt, tgt_type.as_ref())).transpose()?;
        call.function = function.as_ref().map_or(call.function, text);
        ensure!(!call.function.starts_with("mine."), "the mine cannot be filled by `mine.*`");
        let unmask = call.kwargs.iter().any(|(name, it)| name == "unmask" && it.value == true);
        if !pillar::takes_unmask(&call) {
            call.kwargs.retain(|(name, _)| name != "unmask");
        }
        Ok(Self { call, readers, unmask })
    }

    /// Runs the function. Its return is stored whatever the retcode, but an error produces no
    /// entry.
    pub(super) async fn evaluate(&self, ctx: &CallContext) -> Result<MineEntry> {
        let mut ctx = ctx.clone();
        ctx.origin = CallOrigin::Internal;
        let mut value = ctx.start(&self.call)?.await?.value;
        // Other minions would mistake a masked value for the real one.
        ensure!(
            self.unmask || !pillar::mask_secrets(&mut value, &self.call, &ctx).await,
            "the return of {} holds a secret that gpg has decrypted; to share it, add unmask=True",
            self.call.function
        );
        Ok(MineEntry { json: text::encode(&value), readers: self.readers.clone() })
    }
}

fn readers(tgt: &Argument, tgt_type: Option<&Argument>) -> Result<MineTarget> {
    let kind = tgt_type.map(|kind| text(kind).parse()).transpose().context("`allow_tgt_type`")?;
    let kind: TargetKind = kind.unwrap_or_default();
    let tgt = match &tgt.value {
        Value::Array(ids) if kind == TargetKind::List => {
            Vec::from_iter(ids.iter().map(brine_runtime::python::text)).join(",")
        }
        Value::Null | Value::Array(_) | Value::Object(_) => {
            bail!("`allow_tgt` must be a target, or a list of ids with `allow_tgt_type: list`")
        }
        _ => text(tgt),
    };
    // Only a master has the nodegroups.
    if kind != TargetKind::Nodegroup && !tgt.contains("N@") {
        let target = Target::parse(&TargetSpec::new(kind, &tgt), &Nodegroups::default());
        if target.context("`allow_tgt`")?.needs_pillar() {
            bail!("`allow_tgt` cannot match pillar");
        }
    }
    Ok(MineTarget { tgt, tgt_type: kind.to_string() })
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    fn mine_function(definition: Value) -> Result<MineFunction, String> {
        MineFunction::from_definition("f", &definition).map_err(|why| format!("{why:#}"))
    }

    #[test]
    fn a_list_mixes_arguments_with_keywords() {
        let definition = json!([
            {"mine_function": "test.arg"}, 1, {"a": 2}, {"b": 3, "c": 4},
            {"allow_tgt": ["x", 7]}, {"allow_tgt_type": "list"},
        ]);
        let MineFunction { call, readers, .. } = mine_function(definition).unwrap();
        assert_eq!(call.function, "test.arg");
        assert_eq!(json!(call.as_list()), json!([1, {"__kwarg__": true, "a": 2, "b": 3, "c": 4}]));
        assert_eq!(readers, Some(MineTarget { tgt: "x,7".into(), tgt_type: "list".into() }));
    }

    #[test]
    fn a_restriction_that_is_not_understood_is_refused() {
        for (definition, problem) in [
            (json!({"allow_tgt": null}), "must be a target"),
            (json!({"allow_tgt": ["a", "b"]}), "must be a target"),
            (json!({"allow_target": "a"}), "unknown argument `allow_target`"),
            (json!({"allow_tgt_type": "grain"}), "needs `allow_tgt`"),
            (json!({"allow_tgt": "a", "allow_tgt_type": "range"}), "`allow_tgt_type`: unknown"),
            (json!({"allow_tgt": "a:b", "allow_tgt_type": "pillar"}), "cannot match pillar"),
            (json!({"allow_tgt": "a and", "allow_tgt_type": "compound"}), "`allow_tgt`: "),
            (json!({"mine_function": "mine.update"}), "cannot be filled"),
            (json!("eth0"), "expected a list or a map"),
        ] {
            let error = mine_function(definition).unwrap_err();
            assert!(error.contains(problem), "{error}");
        }
    }
}
