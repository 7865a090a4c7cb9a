//! `match.*`: whether a target selects this minion, by the matcher that defines the master's answer.

use anyhow::Result;
use brine_common::config::OneOrMany;
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_common::target::{Entity, Target, TargetKind, TargetSpec, Verdicts};
use brine_wire::{MinionId, ResourceType};
use serde::Deserialize;

use super::{Host, HostFunction, Return, grains, pillar};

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

        impl Function<Host, Return> for $kind {
            const NAME: &str = $name;
            const HELP: &str = $help;

            async fn run(self, host: Host) -> Result<Return> {
                let Options { minion_id, delimiter } =
                    Options { $($option: self.$option,)? ..Options::default() };
                let spec = TargetSpec { text: self.tgt.text(), kind: TargetKind::$kind, delimiter };
                selects(&host, spec, minion_id).await.map(Return::ok)
            }
        }
    };
}

matcher!(Glob(String, minion_id: MinionId), "match.glob", "Tells whether a glob matches the id.");
matcher!(Pcre(String, minion_id: MinionId), "match.pcre", "Tells whether a regex matches the id.");
matcher!(
    List(OneOrMany<String>, minion_id: MinionId),
    "match.list",
    "Tells whether a list, or text with commas, has the id."
);
matcher!(
    Grain(String, delimiter: String),
    "match.grain",
    "Tells whether a grain matches a glob, as in `os:Deb*`."
);
matcher!(
    GrainPcre(String, delimiter: String),
    "match.grain_pcre",
    "Tells whether a grain matches a regex, as in `os:(Debian|Ubuntu)`."
);
matcher!(
    Pillar(String, delimiter: String),
    "match.pillar",
    "Tells whether a part of the pillar matches a glob, as in `db:role:ma*`."
);
matcher!(
    PillarPcre(String, delimiter: String),
    "match.pillar_pcre",
    "Tells whether a part of the pillar matches a regex, as in `db:role:(main|standby)`."
);
matcher!(Ipcidr(String), "match.ipcidr", "Tells whether the minion has an address in a subnet.");
matcher!(
    Compound(String, minion_id: MinionId),
    "match.compound",
    "Tells whether a compound target selects the minion."
);

#[derive(Default)]
struct Options {
    minion_id: Option<MinionId>,
    delimiter: Option<String>,
}

trait Written {
    fn text(self) -> String;
}

impl Written for String {
    fn text(self) -> String {
        self
    }
}

impl Written for OneOrMany<String> {
    fn text(self) -> String {
        self.0.join(",")
    }
}

/// Judges this minion under its own id, or under another that is given. It fails if the target tests
/// pillar and there is none.
pub(super) async fn selects(host: &Host, spec: TargetSpec, id: Option<MinionId>) -> Result<bool> {
    let nodegroups = host.nodegroups();
    let target = blocking(move || Target::parse(&spec, &nodegroups)).await?;
    let pillar =
        if target.needs_pillar() { Some(pillar::current(host, None).await?) } else { None };
    let (grains, id) = (grains::current(host).await?, id.unwrap_or_else(|| host.config.id.clone()));
    blocking(move || {
        let (rtype, pillar) = (ResourceType::minion(), pillar.as_ref().map(|it| &it.values));
        let entity = Entity { pillar, ..Entity::new(id.as_str(), &rtype, &id, Some(&grains)) };
        Ok(target.matches(&entity)? == Some(true))
    })
    .await
}

/// Answers the target's pillar terms for this minion, if it has any.
pub(crate) async fn settle_pillar(host: &Host, target: &mut Target) -> Result<()> {
    if target.needs_pillar() {
        let (pillar, mut verdicts) = (pillar::current(host, None).await?, Verdicts::default());
        verdicts.judge(target, host.config.id.clone(), &pillar.values)?;
        target.settle_pillar(&verdicts.into());
    }
    Ok(())
}
