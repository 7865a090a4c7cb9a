//! `cluster.*`

use anyhow::Result;
use brine_common::function::Function;
use serde::Deserialize;
use serde_json::json;

use super::{Run, Runner};

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Members>()];

#[derive(Deserialize)]
struct Members {}

impl Function<Run, ()> for Members {
    const NAME: &str = "cluster.members";
    const HELP: &str = "Shows this master and its peers, and why any of them is not linked.";

    async fn run(self, run: Run) -> Result<()> {
        let members = run.master.cluster.members();
        let ready = members.iter().all(|member| member.connected);
        // Peers hold no election, so only a master that is alone is known to lead.
        let leader = if let [alone] = &members[..] { alone.id.clone() } else { None };
        run.answer(
            json!({"planned": members.len(), "ready": ready, "leader": leader, "members": members}),
        )
        .await
    }
}
