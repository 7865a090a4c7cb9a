//! A tree's own Python.

mod automation;
mod check;
mod grains;
mod loading;
mod pillar;
mod runners;
mod salt_loader;
mod states;
mod sync;
mod workers;

use brine_harness::{Site, wait_until};

/// Starts or restarts the minion's daemon, and waits until it takes jobs.
fn restart(site: &mut Site) {
    if site.minion.is_started() {
        site.minion.stop();
    }
    site.minion.start();
    let master = site.master.as_ref().expect("the site has a master");
    wait_until("the minion", || master.brine(&[Site::ID, "test.ping"]).code == 0);
}
