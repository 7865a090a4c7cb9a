//! Pins the names, types and label names of `/metrics`, since dashboards and alerts use them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use super::*;

const GOLDEN: &str = "tests/e2e/metrics.golden";

/// These have no sample until the master knows their values.
const LATE_METRICS: [&str; 4] = [
    "brine_git_age_seconds",
    "brine_reactor_lag_events",
    "brine_replication_lag_events",
    "brine_replication_lag_slots",
];

/// A line such as `brine_keys{state} gauge` for each kind of sample on a page.
fn schema(page: &str) -> BTreeSet<String> {
    let types = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let types = BTreeMap::from_iter(types);
    let describe = |sample: &str| {
        let (name, rest) = sample.split_at(sample.find(['{', ' ']).unwrap());
        let histogram = ["_bucket", "_count", "_sum"].iter().find_map(|it| name.strip_suffix(it));
        let kind = types.get(name).or_else(|| types.get(histogram?)).unwrap_or(&"untyped");
        // Without the escapes, label names and quoted values alternate.
        let rest = rest.replace(r"\\", "").replace("\\\"", "");
        let labels = rest.split('"').step_by(2).filter_map(|it| it.strip_suffix('='));
        let mut labels = Vec::from_iter(labels.map(|it| it.trim_start_matches(['{', ','])));
        labels.sort_unstable();
        format!("{name}{{{}}} {kind}", labels.join(","))
    };
    page.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(describe).collect()
}

/// The schema of a master that has a peer, a git remote and a reactor, and so has every metric.
fn full_schema(is_previous_release: bool) -> BTreeSet<String> {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&[("top.sls", "base: {}")]);
    let mut masters = fleet.prepare_cluster::<2>(json!({
        "ext_pillar": [{"git": [format!("main {}", repository.url())]}],
        "reactor": [{"app/x": [fleet.write("reaction.sls", "{}")]}],
    }));
    for master in &mut masters {
        master.configure(json!({"http_listen": fleet.free_address()}));
        master.use_previous_release(is_previous_release);
        master.start();
    }
    wait_for("a sample of every metric", || {
        let schema = schema(&http(&masters[0], "GET /metrics").1);
        let has = |name: &&str| schema.iter().any(|line| line.starts_with(name));
        LATE_METRICS.iter().all(has).then_some(schema)
    })
}

#[test]
fn metrics_have_the_released_names_types_and_labels() {
    brine_fuzz::golden::check(repo_path(GOLDEN), full_schema(false));
}

#[test]
fn every_metric_of_the_previous_release_remains() {
    let Some(_) = previous_release() else { return };
    let golden = fs::read_to_string(repo_path(GOLDEN)).unwrap();
    let mut removed = full_schema(true);
    removed.retain(|line| !golden.lines().any(|it| it == line));
    assert_eq!(removed, BTreeSet::new());
}
