//! `brine-demo`: a tour of Brine on a local fleet.

mod host;
mod inventory;
mod screen;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use brine_harness::supervisor;
use brine_harness::{Fleet, Master, Minion, program, wait_until};
use clap::Parser;
use inventory::Inventory;
use screen::{heading, show, suggest};
use serde_json::json;

/// The minion that manages the inventory.
const EDGE: &str = "edge1";

/// Starts three masters and three minions on loopback, and shows them at work
#[derive(Parser)]
#[command(name = "tests/demo", bin_name = "tests/demo")]
struct Flags {
    /// A CSV or JSON Lines file of your own, to register instead of made-up resources
    file: Option<PathBuf>,
    /// The column or field of FILE that names each record
    #[arg(long, value_name = "NAME", default_value = "id", requires = "file")]
    id_field: String,
    /// How many resources to make up
    #[arg(long, value_name = "N", default_value_t = 1_000_000, conflicts_with = "file")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=20_000_000))]
    resources: u32,
    /// End after the tour, instead of staying up
    #[arg(long)]
    exit: bool,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    // The harness reports errors by panicking. Show the user the message without the source
    // location.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("error: {}", panic.payload_as_str().unwrap_or("the demo failed"));
    }));
    supervisor::run(|| tour(flags))
}

fn tour(flags: Flags) -> Result<()> {
    // Build the programs now if needed, so that the build is not timed.
    program("brine");
    let fleet = Fleet::new();

    heading("Three masters, which share no storage, and three minions");
    let began = Instant::now();
    let cluster = fleet.cluster::<3>(json!({}));
    let masters @ [m1, m2, m3] = cluster.each_ref();
    let web = fleet.minion("web1", &masters, host::settings());
    let _db = fleet.minion("db1", &[m1, m2], json!({}));
    let mut edge = fleet.prepare_minion(EDGE, &[m1], json!({}));
    println!("The cluster and two minions were up in {:.0?}.", began.elapsed());
    println!("web1 connects to m1, m2 and m3, db1 to m1 and m2, and {EDGE} will to m1 alone.");
    show(m1, "brine", &["-C", "T@minion", "test.ping"])?;

    heading("This host's packages, services, ports and users, from web1");
    let has_packages = host::present(&web, &masters)?;

    heading(&format!("An inventory, from a file on {EDGE}"));
    let inventory = match flags.file {
        Some(file) => Inventory::from_file(&file, flags.id_field)?,
        None => Inventory::generate(&fleet, flags.resources)?,
    };
    edge.configure(inventory.settings());
    inventory::follow(&masters, EDGE, inventory.rtype, || edge.spawn())?;
    show(m3, "brine-run", &["resource.count"])?;

    let target = inventory.target(m1)?;
    if let Some(target) = &target {
        heading("A job on some of them");
        show(m1, "brine", &["-G", target, "test.ping", "--out=txt"])?;
        heading(&format!("The same target on m3, to which {EDGE} is not connected"));
        show(m3, "brine", &["-G", target, "--preview-target"])?;
    } else {
        println!("The file has no records, so there is nothing to target.");
    }

    heading("One event, and one copy of it on each master");
    send_event(&web, &masters)?;
    if flags.exit {
        return Ok(());
    }

    heading("The fleet is up. Try these in another terminal");
    if let Some(target) = &target {
        let rows = [&format!("tgt={target}"), "tgt_type=grain", "format=jsonl"];
        suggest(m2, "brine-run", &[&["resource.list"], &rows[..]].concat());
        suggest(m3, "brine", &["-G", target, "--explain"]);
    }
    if has_packages {
        let query = "SELECT minion, name, version FROM package ORDER BY name LIMIT 20";
        suggest(m2, "brine-run", &["resource.query", query]);
    }
    suggest(m1, "brine-run", &["resource.status"]);
    suggest(m1, "brine", &["-C", "T@minion", "cmd.run", "uname -sr"]);
    suggest(&web, "brine-call", &["event.send", "demo/hello", "{from: you}"]);
    suggest(m3, "brine-run", &["state.event", "demo/*", "since=0", "follow=False"]);
    println!("\nCtrl-C stops the fleet and removes its directory.");
    loop {
        std::thread::park();
    }
}

fn send_event(minion: &Minion, masters: &[&Master]) -> Result<()> {
    const TAG: &str = "demo/deployed";
    show(minion, "brine-call", &["event.send", TAG, "{app: shop}"])?;
    for master in masters {
        wait_until("the event to be logged", || !master.events(TAG).is_empty());
        let copies = show(master, "brine-run", &["state.event", TAG, "follow=False"])?;
        ensure!(copies == 1, "{} has {copies} copies of the event", master.id());
    }
    Ok(())
}
