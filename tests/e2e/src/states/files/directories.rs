//! `clean`, and sources that are merged.

use super::Host;

#[test]
fn clean_keeps_files_managed_by_required_states() {
    let host = Host::new("mkdir -p d/own d/s; touch d/own/a d/s/stray d/stray");
    host.apply(
        &[
            "recurse: [name: '@/d', source: salt://tree]",
            "directory: [name: '@/d/own']",
            "managed: [name: '@/d/s/../round', contents: about]",
            "directory: [name: '@/d', clean: True, require: [s0, s1, s2]]",
        ],
        "",
    );
    assert_eq!(host.sh("find d -type f | sort"), "d/a\nd/own/a\nd/round\nd/s/b\n");
}

#[test]
fn clean_works_in_a_directory_that_a_required_state_makes() {
    let host = Host::new("mkdir d e; touch d/stray e/stray");
    let states = [
        "directory: [name: '@/d']",
        "recurse: [name: '@/d', source: salt://tree, clean: True, require: [s0]]",
        "directory: [name: '@/e/']",
        "directory: [name: '@/e', clean: True, require: [s2]]",
    ];
    host.apply(&states, "");
    assert_eq!(host.sh("find . -type f | sort"), "./d/a\n./d/s/b\n");
}

#[test]
fn of_merged_sources_the_first_decides_between_a_file_and_a_directory() {
    let host = Host::new("");
    host.0.set_files(&[
        ("one/a", ""),
        ("one/b/c", ""),
        ("two/a/c", ""),
        ("two/b", ""),
        ("two/bb", ""),
    ]);
    host.changes("recurse: [name: '@/d', source: [salt://one, salt://two], merge: True]");
    assert_eq!(host.sh("find d -type f | sort"), "d/a\nd/b/c\nd/bb\n");
}
