//! Several jobs and processes that change one file.

use std::fs::File;
use std::io::Write;

use brine_harness::{Site, require};

use super::Host;

const WRITERS: usize = 12;

#[test]
fn edits_by_jobs_and_calls_are_serialized() {
    let mut site = Site::with_master();
    site.minion.start();
    let master = site.master.as_ref().unwrap();
    master.wait_for_answer(&["manage.up"], |up| up[0] == Site::ID);
    // A long file makes each edit take a while.
    site.fleet.write("work/f", "filler\n".repeat(20_000) + "last\n");
    std::os::unix::fs::symlink("f", site.root.join("link")).unwrap();
    std::thread::scope(|scope| {
        for n in 0..WRITERS * 2 {
            let site = &site;
            scope.spawn(move || {
                let path = site.root.join(if n % 3 == 0 { "link" } else { "f" });
                let (path, line) = (path.to_str().unwrap(), format!("line{n}"));
                let (repl, content) = (format!(r"{line}\nlast"), format!("content={line}"));
                let (start, end) = (format!("<{n}"), format!("{n}>"));
                let call: &[&str] = match n / 2 % 5 {
                    0 => &["file.append", path, &line],
                    1 => &["file.prepend", path, &line],
                    2 => &["file.replace", path, "^last$", &repl, "backup=False"],
                    3 => &["file.line", path, &content, "mode=insert", "location=start"],
                    _ => &[
                        "file.blockreplace",
                        path,
                        &start,
                        &end,
                        &content,
                        "append_newline=True",
                        "prepend_if_not_found=True",
                        "backup=False",
                    ],
                };
                match n % 2 {
                    0 => master.brine(&[&["--timeout=60", Site::ID], call].concat()).ok(),
                    _ => site.minion.call(&[&["--local"], call].concat()).ok(),
                };
            });
        }
    });
    let text = site.read("f").unwrap();
    assert_eq!(text.lines().filter(|line| line.starts_with("line")).count(), WRITERS * 2);
    assert_eq!(std::fs::read_dir(&site.root).unwrap().count(), 2);
}

#[test]
fn states_of_separately_configured_minions_are_serialized() {
    let is_root = nix::unistd::Uid::effective().is_root();
    require!(is_root, "root");
    let shared = Host::new("seq 1 12 | sed 's/.*/#on&;/' >toggled");
    std::thread::scope(|scope| {
        for n in 1..=WRITERS {
            let root = shared.0.root.display();
            scope.spawn(move || {
                let states = [
                    format!("append: [name: {root}/d/e/new, text: a{n}, makedirs: True]"),
                    format!("keyvalue: [name: {root}/keys, key: k{n}, value: 1, create_if_missing: True, append_if_not_found: True]"),
                    format!("serialize: [name: {root}/data, dataset: {{k{n}: 1}}, merge_if_exists: True, check_cmd: 'true']"),
                    format!("uncomment: [name: {root}/toggled, regex: 'on{n};', backup: False]"),
                ];
                for result in Host::new("").apply(&states, "") {
                    assert_eq!(result["result"], true, "{result:#}");
                }
            });
        }
    });
    assert_eq!(
        shared.sh("grep -hc '^[^#]' d/e/new keys data toggled; ls -A"),
        "12\n12\n12\n12\nd\ndata\nkeys\ntoggled\n"
    );
}

#[test]
fn a_process_that_has_the_file_open_keeps_writing_to_it() {
    let host = Host::new("printf a >log");
    let mut log = File::options().append(true).open(host.0.root.join("log")).unwrap();
    host.changes("append: [name: '@/log', text: b]");
    writeln!(log, "c").unwrap();
    host.0.call(&["file.append", &host.expand_paths("@/log"), "d"]).ok();
    writeln!(log, "e").unwrap();
    assert_eq!(host.sh("cat log"), "a\nb\nc\nd\ne\n");
}
