//! `match.*`: tests whether a target selects this minion, using the master's reference matcher.

use anyhow::Result;
use brine_matchers::{Entity, PillarMatches, Target, TargetKind, TargetSpec};
use brine_runtime::config::OneOrMany;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_wire::{MinionId, ResourceType};
use serde::Deserialize;

use super::{CallContext, HostFunction, Return, grains, pillar};

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Compound>(),
    HostFunction::of::<Glob>(),
    HostFunction::of::<Grain>(),
    HostFunction::of::<GrainPcre>(),
    HostFunction::of::<Ipcidr>(),
    HostFunction::of::<List>(),
    HostFunction::of::<Pcre>(),
    HostFunction::of::<Pillar>(),
    HostFunction::of::<PillarPcre>(),
];

/// Declares the function for one kind of target, with the optional argument that Salt gives it.
macro_rules! matcher {
    ($kind:ident($tgt:ty $(, $option:ident: $type:ty)?), $name:literal, $help:literal) => {
        #[derive(Deserialize)]
        struct $kind {
            tgt: $tgt,
            $($option: Option<$type>,)?
        }

        impl Function<CallContext, Return> for $kind {
            const NAME: &str = $name;
            const HELP: &str = $help;

            async fn run(self, ctx: CallContext) -> Result<Return> {
                let Options { minion_id, delimiter } =
                    Options { $($option: self.$option,)? ..Options::default() };
                let spec = TargetSpec { text: self.tgt.text(), kind: TargetKind::$kind, delimiter };
                selects(&ctx, spec, minion_id).await.map(Return::ok)
            }
        }
    };
}

matcher!(Glob(String, minion_id: MinionId), "match.glob", "Returns whether a glob matches the id.");
matcher!(Pcre(String, minion_id: MinionId), "match.pcre", "Returns whether a regex matches the id.");
matcher!(
    List(OneOrMany<String>, minion_id: MinionId),
    "match.list",
    "Returns whether a list, or text with commas, has the id."
);
matcher!(
    Grain(String, delimiter: String),
    "match.grain",
    "Returns whether a grain matches a glob, as in `os:Deb*`."
);
matcher!(
    GrainPcre(String, delimiter: String),
    "match.grain_pcre",
    "Returns whether a grain matches a regex, as in `os:(Debian|Ubuntu)`."
);
matcher!(
    Pillar(String, delimiter: String),
    "match.pillar",
    "Returns whether a part of the pillar matches a glob, as in `db:role:ma*`."
);
matcher!(
    PillarPcre(String, delimiter: String),
    "match.pillar_pcre",
    "Returns whether a part of the pillar matches a regex, as in `db:role:(main|standby)`."
);
matcher!(Ipcidr(String), "match.ipcidr", "Returns whether the minion has an address in a subnet.");
matcher!(
    Compound(String, minion_id: MinionId),
    "match.compound",
    "Returns whether a compound target selects the minion."
);

#[derive(Default)]
struct Options {
    minion_id: Option<MinionId>,
    delimiter: Option<String>,
}

trait TargetText {
    fn text(self) -> String;
}

impl TargetText for String {
    fn text(self) -> String {
        self
    }
}

impl TargetText for OneOrMany<String> {
    fn text(self) -> String {
        self.0.join(",")
    }
}

/// Matches this minion against the target, under `id` if one is given. Fails if the target needs
/// pillar and none is available.
pub(super) async fn selects(
    ctx: &CallContext,
    spec: TargetSpec,
    id: Option<MinionId>,
) -> Result<bool> {
    let nodegroups = ctx.nodegroups();
    let target = blocking(move || Target::parse(&spec, &nodegroups)).await?;
    let pillar = if target.needs_pillar() { Some(pillar::current(ctx, None).await?) } else { None };
    let (grains, id) = (grains::current(ctx).await?, id.unwrap_or_else(|| ctx.config.id.clone()));
    blocking(move || {
        let (rtype, pillar) = (ResourceType::minion(), pillar.as_ref().map(|it| &it.values));
        let entity = Entity { pillar, ..Entity::new(id.as_str(), &rtype, &id, Some(&grains)) };
        Ok(target.matches(&entity)? == Some(true))
    })
    .await
}

/// Evaluates the target's pillar terms, if any, for this minion.
pub(crate) async fn resolve_pillar_terms(ctx: &CallContext, target: &mut Target) -> Result<()> {
    if target.needs_pillar() {
        let (pillar, mut matches) = (pillar::current(ctx, None).await?, PillarMatches::default());
        matches.evaluate(target, ctx.config.id.clone(), &pillar.values)?;
        target.resolve_pillar(&matches.into());
    }
    Ok(())
}
