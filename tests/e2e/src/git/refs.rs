//! After a fetch the mirror matches the remote, or there is an error.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::*;

/// Every `git` on `PATH`. Versions differ in how they follow tags.
fn gits() -> BTreeSet<PathBuf> {
    let path = std::env::var_os("PATH").unwrap();
    std::env::split_paths(&path).flat_map(|dir| dir.join("git").canonicalize()).collect()
}

/// Replaces the master's `git` with this shell script.
pub(super) fn use_git(master: &mut Master, script: &str) {
    let git = master.dir().join("git");
    fs::write(&git, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(git, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", master.dir().display(), std::env::var("PATH").unwrap());
    master.set_env("PATH", &path);
}

/// Replaces the repository `shallow` with the last commit of `origin`, and returns its URL.
fn clone_shallow(fleet: &Fleet, origin: &Repository) -> String {
    let path = fleet.dir().join("shallow");
    let _ = fs::remove_dir_all(&path);
    origin.git(&["clone", "--quiet", "--bare", "--depth=1", &origin.url(), path.to_str().unwrap()]);
    format!("file://{}", path.display())
}

#[test]
fn a_remote_that_is_shallow_from_the_start_or_becomes_so_is_followed() {
    let fleet = Fleet::new();
    let origin = Repository::new(&fleet, "origin");
    origin.commit(&pillar_files(0));
    origin.commit(&pillar_files(1));
    let master = fleet.master("m1", from_main(&clone_shallow(&fleet, &origin)));
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1));
    for number in [3, 5] {
        origin.commit(&pillar_files(number - 1));
        let commit = origin.commit(&pillar_files(number));
        clone_shallow(&fleet, &origin);
        master.answer(&["git_pillar.update"]);
        assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(number));
        assert_eq!(
            [&status(&master)["commit"], &status(&master)["error"]],
            [&json!(commit), &json!(null)]
        );
    }
}

#[test]
fn a_fetch_that_succeeds_without_bringing_a_branch_is_an_error() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    let first = repository.commit(&pillar_files(1));
    let mut master = fleet.prepare_master("m1", from_main(&repository.url()));
    let (git, idle) = (gits().pop_first().unwrap(), fleet.dir().join("idle"));
    let decline = format!(r#"case " $* " in *" fetch "*) [ -e {idle:?} ] && exit 0; esac"#);
    use_git(&mut master, &format!("{decline}\nexec {git:?} \"$@\""));
    master.start();
    master.answer(&["git_pillar.update"]);

    fs::write(&idle, "").unwrap();
    repository.commit(&pillar_files(2));
    master.run(&["git_pillar.update"]).fails(1, "did not fetch refs/heads/main");
    assert!(status(&master)["commit"] == first && status(&master)["error"].is_string());
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1));
    fs::remove_file(idle).unwrap();
    master.answer(&["git_pillar.update"]);
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(2));
}

#[test]
fn a_tag_of_a_tag_leads_to_its_commit_with_every_git() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    let commit = repository.commit(&pillar_files(1));
    for (tag, of) in [("v1", "main"), ("v2", "v1"), ("v3", "v2")] {
        repository.git(&["tag", "--annotate", "--message=Release", tag, of]);
    }
    repository.commit(&pillar_files(2));
    let name = format!("v3 {}", repository.url());
    for git in gits() {
        let mut master = fleet.prepare_master("m1", from_git(json!([{&name: [{"env": "base"}]}])));
        use_git(&mut master, &format!("exec {git:?} \"$@\""));
        master.start();
        assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1), "{git:?}");
        assert_eq!(status(&master)["commit"], commit);
        assert_eq!(master.answer(&["git_pillar.update"]), json!({&name: false}));
    }
}
