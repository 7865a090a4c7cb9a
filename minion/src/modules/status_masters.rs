//! `status.masters`

use anyhow::Result;
use brine_outbox::Backlog;
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return};
use brine_transport::Address;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::client::{LinkState, Links};
use crate::exec::{CallContext, Process, functions};
use crate::resources::inventory::InventorySync;

functions! {
    impl Masters;
}

#[derive(Deserialize)]
struct Masters {}

impl Function<CallContext, Return> for Masters {
    const NAME: &str = "status.masters";
    const HELP: &str = "Shows the daemon's link to each master, the inventories registered there, \
        and the events queued for it.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        if let Some(ret) = ctx.forward_to_daemon().await? {
            return Ok(ret);
        }
        blocking(move || {
            let masters = &ctx.settings.masters;
            let (outbox, links) = match &ctx.process {
                Process::Daemon(daemon) => (daemon.outbox.clone(), Some(&daemon.links)),
                Process::OneShot { .. } => (ctx.settings.open_outbox()?, None),
            };
            let (mut all, connected) =
                (Map::new(), links.map(Links::connected).unwrap_or_default());
            for address in &masters.addresses {
                let mut shown = link(links, address, masters.uses_failover());
                let Backlog { events, bytes, oldest } = outbox.backlog(address)?;
                let oldest = oldest.map(|age| age.as_secs());
                shown["backlog"] = json!({"events": events, "bytes": bytes, "oldest": oldest});
                let link = connected.iter().find(|(by, _)| shown["by"] == by.to_string());
                if let Some((_, link)) = link {
                    shown["inventories"] = inventories(&link.inventory_sync).into();
                }
                all.insert(address.to_string(), shown);
            }
            Ok(Return::ok(all))
        })
        .await
    }
}

fn link(links: Option<&Links>, address: &Address, uses_failover: bool) -> Value {
    let Some(links) = links else { return json!({"connected": false, "state": "no service"}) };
    match links.state(address) {
        LinkState::Up { master, via, age } => json!({
            "connected": true, "state": "connected", "master": master.member,
            "cluster": master.cluster, "by": via.to_string(), "age": age.as_secs(),
        }),
        LinkState::Down(error) => {
            let is_standby = uses_failover && !links.connected().is_empty();
            let state = if is_standby { "standby" } else { "connecting" };
            json!({"connected": false, "state": state, "error": error})
        }
    }
}

/// Describes each inventory. The count is null while the inventory is being registered.
fn inventories(inventory_sync: &InventorySync) -> Map {
    let each = inventory_sync.statuses().into_iter().map(|(rtype, status)| {
        let (count, error) = status.map_or((None, None), |it| (it.clone().ok(), it.err()));
        (rtype.to_string(), json!({"count": count, "error": error}))
    });
    each.collect()
}
