//! `match.*`: whether a target selects this minion, by the matcher that defines the master's answer.

use anyhow::Result;
use brine_common::config::OneOrMany;
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_common::target::{Entity, Target, TargetKind, TargetSpec};
use brine_wire::{MinionId, ResourceType};
use serde::Deserialize;

use super::{Host, HostFunction, Return, grains};

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Compound>(),
    HostFunction::of::<Glob>(),
    HostFunction::of::<Grain>(),
    HostFunction::of::<GrainPcre>(),
    HostFunction::of::<Ipcidr>(),
    HostFunction::of::<List>(),
    HostFunction::of::<Pcre>(),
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

/// Judges this minion's grains under its own id, or under another that is given.
pub(super) async fn selects(host: &Host, spec: TargetSpec, id: Option<MinionId>) -> Result<bool> {
    let (grains, config) = (grains::current(host).await?, host.config.clone());
    blocking(move || {
        let (minion, rtype) = (id.as_ref().unwrap_or(&config.id), &ResourceType::minion());
        let entity = Entity { id: minion.as_str(), rtype, minion, grains: Some(&grains) };
        Ok(Target::parse(&spec, &config.functions.nodegroups)?.matches(&entity)? == Some(true))
    })
    .await
}
