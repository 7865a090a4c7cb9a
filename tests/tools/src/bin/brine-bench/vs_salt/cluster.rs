//! Times three masters without shared storage, from their start until all are voters.

use std::thread::sleep;
use std::time::{Duration, Instant};

use brine_harness::Fleet;
use serde_json::json;

use crate::Sizes;
use crate::cluster::form;
use crate::measure::repeat;
use crate::report::{Baseline, Report, SECONDS};
use crate::salt::Salt;

pub(super) fn measure(sizes: &Sizes, report: &mut Report) {
    let [brine] = repeat(sizes.slow_runs, form);
    // Salt's masters sometimes fail to form a cluster when started together, so failed runs are
    // skipped.
    let salt = Vec::from_iter((0..sizes.slow_runs).filter_map(|_| form_in_salt(sizes)));
    report.note(format!("Its cluster formed in {} of {} tries.", salt.len(), sizes.slow_runs));
    report.compare_and_chart(
        Baseline::Salt,
        "Three masters form a cluster",
        SECONDS,
        &brine,
        &salt,
    );
}

/// Salt identifies a peer by IP address and needs the same port on each, so each master gets its
/// own fleet.
fn form_in_salt(sizes: &Sizes) -> Option<f64> {
    let fleets = [(); 3].map(|()| Fleet::new());
    let pools = fleets.each_ref().map(Fleet::free_address);
    let began = Instant::now();
    let masters = Vec::from_iter(fleets.iter().zip(pools).map(|(fleet, pool)| {
        let peers = pools.iter().map(|peer| peer.ip()).filter(|peer| *peer != pool.ip());
        let settings = json!({
            "id": pool.ip(), "cluster_id": "fleet", "cluster_secret": "only for the benchmark",
            "cluster_peers": Vec::from_iter(peers), "cluster_pool_port": pool.port(),
            "cluster_pki_dir": fleet.dir().join("pki"), "cluster_isolated_filesystem": true,
        });
        Salt::spawn_master(fleet, settings)
    }));
    // A master writes this file once a committed entry makes it a voter. Only one can bootstrap the
    // cluster.
    let is_ready = |salt: &Salt| salt.dir.join("var/cache/salt/master/health/ready").exists();
    while !masters.iter().all(is_ready) {
        if began.elapsed() > sizes.salt_limit {
            return None;
        }
        sleep(Duration::from_millis(20));
    }
    Some(began.elapsed().as_secs_f64())
}
