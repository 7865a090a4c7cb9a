//! The flags that select the target type.

use brine_matchers::{TargetKind, TargetSpec};

#[derive(clap::Args)]
#[command(next_help_heading = "Targets")]
#[group(skip)]
pub(super) struct TargetFlags {
    /// A regex on ids
    #[arg(short = 'E', long, group = "kind")]
    pcre: bool,
    /// A comma-separated list of exact ids
    #[arg(short = 'L', long, group = "kind")]
    list: bool,
    /// A glob on a grain, such as os:Deb*
    #[arg(short = 'G', long, group = "kind")]
    grain: bool,
    /// A regex on a grain
    #[arg(short = 'P', long, group = "kind")]
    grain_pcre: bool,
    /// A glob on a minion's pillar, such as db:role:main
    #[arg(short = 'I', long, group = "kind")]
    pillar: bool,
    /// A regex on a minion's pillar
    #[arg(short = 'J', long, group = "kind")]
    pillar_pcre: bool,
    /// An address or a network
    #[arg(short = 'S', long, group = "kind")]
    ipcidr: bool,
    /// A name from the nodegroups setting
    #[arg(short = 'N', long, group = "kind")]
    nodegroup: bool,
    /// Terms such as G@env:prod and T@vm, joined by and, or, not and parentheses
    #[arg(short = 'C', long, group = "kind")]
    compound: bool,
    /// An SQL query whose first column is minions' ids or resources' srn
    #[arg(short = 'Q', long, group = "kind")]
    query: bool,
    /// The separator between keys and the pattern for -G, -P, -I and -J [default: :]
    #[arg(long)]
    delimiter: Option<String>,
}

impl TargetFlags {
    pub(super) fn spec(self, text: String) -> TargetSpec {
        let kinds = [
            (self.pcre, TargetKind::Pcre),
            (self.list, TargetKind::List),
            (self.grain, TargetKind::Grain),
            (self.grain_pcre, TargetKind::GrainPcre),
            (self.pillar, TargetKind::Pillar),
            (self.pillar_pcre, TargetKind::PillarPcre),
            (self.ipcidr, TargetKind::Ipcidr),
            (self.nodegroup, TargetKind::Nodegroup),
            (self.compound, TargetKind::Compound),
            (self.query, TargetKind::Query),
        ];
        let kind =
            kinds.into_iter().find(|(given, _)| *given).map_or(TargetKind::Glob, |(_, kind)| kind);
        TargetSpec { text, kind, delimiter: self.delimiter }
    }
}
