//! Compares Brine and Salt at registering, targeting and pinging standard resources.

use brine_harness::standard_resource::Ids;
use brine_harness::{Fleet, Outcome, Relay, write_tree};
use serde_json::json;

use crate::inventory::Inventory;
use crate::measure::{TIMEOUT, repeat, timed};
use crate::report::Baseline::Salt as SALT;
use crate::report::{KB, MIB, Report, SECONDS, format_number};
use crate::salt::Salt;
use crate::targeting::Query;
use crate::{Sizes, jobs, registration};

const CACHES: [&str; 2] = ["localfs", "mmap_cache"];

/// Salt's master fires this event once it has stored the grains of every resource.
const REGISTERED: &str = "resource/refresh/edge";

/// A Salt deployment that has registered an inventory, with the time and memory that took.
struct Registered {
    cache: &'static str,
    seconds: f64,
    memory: f64,
    salt: Salt,
    relay: Relay,
    _fleet: Fleet,
}

pub(super) fn measure(sizes: &Sizes, report: &mut Report) {
    let mut steps = sizes.salt_steps.iter().map(|&count| Inventory::write(count, Ids::Sequential));
    let mut inventory = steps.next().expect("there is a first step");
    let trials = CACHES.map(|cache| Registered::new(&inventory, cache, sizes));
    let mut trials = Vec::from_iter(trials.into_iter().flatten());
    trials.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let mut trials = trials.into_iter();
    let Some(mut largest) = trials.next() else {
        return registration(&inventory, None, sizes, report);
    };
    let slower = trials.last().map_or("did not finish".into(), |other| {
        format!("took {} s", format_number(other.seconds))
    });
    report.note(format!(
        "Its resources are in `cache: {}`. The other cache {slower} to register {}.",
        largest.cache,
        format_number(inventory.count)
    ));
    registration(&inventory, Some(&largest), sizes, report);
    reregistration(&inventory, &largest, report);
    ping(&inventory, &largest.salt, sizes, report);

    for next in steps {
        let run = Registered::new(&next, largest.cache, sizes);
        registration(&next, run.as_ref(), sizes, report);
        let Some(run) = run else { break };
        (inventory, largest) = (next, run);
    }
    targeting(&inventory, &largest.salt, sizes, report);
}

fn registration(
    inventory: &Inventory,
    salt: Option<&Registered>,
    sizes: &Sizes,
    report: &mut Report,
) {
    let [seconds, memory] = repeat(sizes.slow_runs, || {
        let run = inventory.register::<1>();
        [run.seconds, run.total_rss()]
    });
    let count = format_number(inventory.count);
    let what = format!("Register {count}");
    report.compare_and_chart(SALT, &what, SECONDS, &seconds, salt.map(|it| it.seconds).as_slice());
    if let Some(salt) = salt {
        let what = format!("Peak memory to register {count}");
        report.compare_and_chart(SALT, &what, MIB, &memory, &[salt.memory]);
    }
}

fn reregistration(
    inventory: &Inventory,
    Registered { salt, relay, .. }: &Registered,
    report: &mut Report,
) {
    let bytes = || (relay.bytes_up() + relay.bytes_down()) as f64;
    let before = bytes();
    salt.job(&["-t", "600", "edge", "saltutil.refresh_resources"]);
    salt.next_event(REGISTERED, TIMEOUT).expect("it registers again");
    let (sent, (_, brine)) = (bytes() - before, registration::traffic(inventory));
    let what = format!("Bytes to register the same {} again", format_number(inventory.count));
    report.compare(SALT, &what, KB, &[brine], &[sent]);
}

fn ping(inventory: &Inventory, salt: &Salt, sizes: &Sizes, report: &mut Report) {
    let ids = Vec::from_iter(inventory.resources().take(sizes.salt_pinged).map(|one| one.id));
    let (target, run) = (format!("L@{}", ids.join(",")), inventory.register::<1>());
    let [brine, _] = repeat(sizes.quick_runs, || jobs::ping(&run.masters[0], &target, &ids));
    let what = format!("`test.ping` on {} resources", ids.len());
    report.compare_and_chart(
        SALT,
        &what,
        SECONDS,
        &brine,
        &super::ping(salt, &target, &ids, 1, sizes),
    );
    // If the ping timed out, the minion still has jobs to start.
    salt.processes().wait_until_idle();
}

fn targeting(inventory: &Inventory, salt: &Salt, sizes: &Sizes, report: &mut Report) {
    let run = inventory.register::<1>();
    for query in Query::all(inventory.count, inventory.ids) {
        // Salt matches a glob only against minion ids.
        let is_glob = query.target.ends_with('*') && !query.target.contains('@');
        let target = format!("{}{}", if is_glob { "G@resource_id:" } else { "" }, query.target);
        let [seconds] = repeat(sizes.slow_runs, || {
            let mut command = salt.command("salt");
            command.args(["--preview-target", "-C", &target]);
            let (seconds, mut outcome) = timed(|| Outcome::of(&mut command));
            if query.expected.is_empty() {
                outcome = Outcome { code: 0, ..outcome.fails(2, "No return received") };
            }
            query.check(outcome);
            [seconds]
        });
        let brine = query.time(&run.masters[0], sizes);
        report.compare_and_chart(SALT, &query.label(inventory.count), SECONDS, &brine, &seconds);
    }
}

impl Registered {
    /// Returns `None` on timeout.
    fn new(inventory: &Inventory, cache: &'static str, sizes: &Sizes) -> Option<Self> {
        let fleet = Fleet::new();
        let pillar = fleet.dir().join("pillar");
        write_tree(&pillar, [("top.sls", "base: {'*': [vm]}"), ("vm.sls", "resources: {vm: {}}")]);
        let mut salt =
            Salt::master(&fleet, json!({"cache": cache, "pillar_roots": {"base": [pillar]}}));
        let relay = Relay::new(fleet.free_address(), salt.address);
        let settings =
            json!({"master_port": relay.address().port(), "vm_inventory": inventory.path()});
        let (seconds, (peak, event)) = timed(|| {
            salt.spawn_minion("edge", settings);
            (salt.processes().watch_memory(), salt.next_event(REGISTERED, sizes.salt_limit))
        });
        let memory = peak.bytes();
        event?;
        let (id, grains) = inventory.last();
        assert_eq!(salt.run(&["resource.show_grains", "vm", &id]), grains);
        let mut all = salt.command("salt");
        let all = Outcome::of(all.args(["--preview-target", "--out=json", "-C", "T@vm"]));
        assert_eq!(all.ok().json().as_array().map(Vec::len), Some(inventory.count as usize));
        Some(Self { cache, seconds, memory, salt, relay, _fleet: fleet })
    }
}
