//! The flags of `brine-call` that replace a setting.

use anyhow::Result;
use brine_runtime::config::{Paths, Settings};
use brine_wire::MinionId;
use brine_wire::value::json;

use crate::daemon::minion_id;

#[derive(clap::Args)]
pub(super) struct OverrideFlags {
    /// Act as the minion with this id
    #[arg(long)]
    id: Option<MinionId>,
    /// With --local, use this directory as the only environment of file_roots. It can be repeated
    #[arg(long, value_name = "DIR")]
    file_root: Vec<String>,
    /// Like --file-root, for pillar_roots
    #[arg(long, value_name = "DIR")]
    pillar_root: Vec<String>,
}

impl OverrideFlags {
    pub(super) fn has_roots(&self) -> bool {
        !self.file_root.is_empty() || !self.pillar_root.is_empty()
    }

    pub(super) fn apply(&self, settings: &mut Settings, is_local: bool) -> Result<()> {
        for (key, dirs) in [("file_roots", &self.file_root), ("pillar_roots", &self.pillar_root)] {
            if !dirs.is_empty() {
                settings.set(key, json!({"base": dirs}));
            }
        }
        let own_id = |settings: &Settings| minion_id(settings).ok();
        let Some(id) = self.id.as_ref().filter(|&id| own_id(settings).as_ref() != Some(id)) else {
            return Ok(());
        };
        // The daemon would answer a forwarded call under its own id. It would also send the events
        // and the mine of a shared data directory as its own. A masterless call keeps that
        // directory, so that its state runs still exclude the daemon's.
        let name = blake3::hash(id.as_str().as_bytes()).to_hex();
        let own_dir = Paths::new(settings)?.data.join("ids").join(&name[..16]);
        settings.set("sock_dir", own_dir.to_string_lossy().into());
        if !is_local && settings.values()["file_client"] != "local" {
            settings.set("cachedir", own_dir.to_string_lossy().into());
        }
        settings.set("id", id.as_str().into());
        settings.set("append_domain", json!(null));
        Ok(())
    }
}
