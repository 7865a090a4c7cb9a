//! Checks the manual against the programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;

fn page(name: &str) -> String {
    fs::read_to_string(repo_path(name)).unwrap()
}

/// The Markdown files in a directory, at any depth.
fn pages_in(dir: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for path in fs::read_dir(dir).unwrap().map(|it| it.unwrap().path()) {
        if path.is_dir() {
            pages.extend(pages_in(&path));
        } else if path.extension().is_some_and(|it| it == "md") {
            pages.push(path);
        }
    }
    pages
}

fn describe(role: &str, what: &str) -> String {
    Outcome::of(Command::new(program(&format!("brine-{role}"))).args(["--describe", what]))
        .ok()
        .stdout
}

/// Whether the output has these lines in this order, where `...` stands for any text.
fn shows(output: &str, lines: &str) -> bool {
    let mut parts = lines.lines().flat_map(|line| line.trim().split("..."));
    parts.try_fold(output, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

#[test]
fn the_reference_is_what_the_code_describes() {
    for role in ["master", "minion"] {
        let (name, text) = (format!("docs/reference/{role}.md"), describe(role, "reference"));
        if is_rewriting() {
            fs::write(repo_path(&name), &text).unwrap();
        }
        assert!(
            page(&name) == text,
            "{name} is out of date; run: BRINE_REWRITE=1 tests/run reference"
        );
    }
}

#[test]
fn every_default_of_the_packaged_settings_can_be_set() {
    let fleet = Fleet::new();
    for role in ["master", "minion"] {
        let commented = describe(role, "settings");
        let settings = commented
            .lines()
            .filter(|it| !it.starts_with("# "))
            .filter_map(|it| it.strip_prefix('#'));
        let settings = Vec::from_iter(settings);
        assert!(settings.len() > 30, "{commented}");
        fleet.write(role, settings.join("\n"));
        let mut check = Command::new(program(&format!("brine-{role}")));
        assert_eq!(
            Outcome::of(check.arg("--check-config").arg("-c").arg(fleet.dir())).ok().stderr,
            ""
        );
    }
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for path in pages_in(&repo_path("docs")).into_iter().chain([repo_path("README.md")]) {
        let text = fs::read_to_string(&path).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|it| !it.starts_with("http") && !it.contains('\'')) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let is_heading = |line: &str| {
                let title = line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
                line.starts_with('#')
                    && title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
                        == anchor
            };
            if !target.exists()
                || !(anchor.is_empty()
                    || fs::read_to_string(target).unwrap().lines().any(is_heading))
            {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

/// A `console` block holds commands with their output, and a block that starts with a path is a
/// file.
#[test]
fn the_commands_of_getting_started_work_as_they_are_written() {
    let Some(root) = Sandbox::booted() else { return };
    super::packages::build(&root, brine_runtime::RELEASE, "/tmp/target/debian");
    let (text, mut commands) = (page("docs/start/getting-started.md"), 0);
    for block in text.split("```").skip(1).step_by(2) {
        let (kind, body) = block.split_once('\n').unwrap();
        if let Some((path, content)) = body.strip_prefix("# /").and_then(|it| it.split_once('\n')) {
            root.write(&format!("/{path}"), content);
        }
        for step in format!("\n{body}").split("\n$ ").skip(1).filter(|_| kind == "console") {
            let (command, lines) = step.split_once('\n').unwrap_or((step, ""));
            // A reader pauses between commands, which gives the daemons time to catch up.
            wait_until(&format!("`{command}` to print {lines}"), || {
                let outcome =
                    Outcome::of(root.command("sh").args(["-c", &format!("cd /tmp; {command}")]));
                let is_right = outcome.code == 0 && shows(&outcome.stdout, lines);
                is_right || {
                    eprintln!("{command}: {outcome:?}");
                    false
                }
            });
            commands += 1;
        }
    }
    assert!(commands > 10);
}

#[test]
fn the_example_of_a_trees_python_works_as_it_is_written() {
    let (site, text) = (brine_harness::Site::masterless(), page("docs/guide/python.md"));
    let blocks = text.split("```").skip(1).step_by(2);
    let blocks = Vec::from_iter(blocks.filter_map(|block| block.split_once('\n')));
    let files = blocks.iter().filter_map(|it| it.1.strip_prefix("# /srv/salt/")?.split_once('\n'));
    site.set_files(&Vec::from_iter(files));
    let (_, console) = blocks.iter().find(|(kind, _)| *kind == "console").unwrap();
    let steps = Vec::from_iter(console.split("$ brine-call --local ").skip(1));
    assert!(steps.len() > 2, "{console}");
    for (command, lines) in steps.into_iter().map(|step| step.split_once('\n').unwrap()) {
        let outcome = site.call(&Vec::from_iter(command.split(' '))).ok();
        assert!(shows(&outcome.stdout, lines), "{command}: {outcome:?}");
    }
}
