//! `file.blockreplace` finds its own block, and no other.

use super::Host;

/// The markers, the content, the file before, and the file afterwards.
#[rustfmt::skip]
const BLOCKS: &[([&str; 2], &str, &str, &str)] = &[
    (APP, "n", "# B app2\no\n# E app2\n", "# B app2\no\n# E app2\n# B app\nn\n# E app\n"),
    (APP, "n", "# B app-db\no\n# E app-db\n# B app\np\n# E app\n", "# B app-db\no\n# E app-db\n# B app\nn\n# E app\n"),
    (APP, "n", "# B app two\no\n# E app two\n", "# B app two\no\n# E app two\n# B app\nn\n# E app\n"),
    (["# B app", "# E"], "n", "# B app two\no\n# E\n", "# B app two\no\n# E\n# B app\nn\n# E\n"),
    (["app {", "} app"], "n", "webapp {\no\n} webapp\n", "webapp {\no\n} webapp\napp {\nn\n} app\n"),
    (["# B web", "# E web"], "n", "# B web test -DO-NOT-EDIT-\no\n# E web test --\n", "# B web test -DO-NOT-EDIT-\no\n# E web test --\n# B web\nn\n# E web\n"),
    (APP, "n", "# B app two (do not edit)\no\n# E app two\n", "# B app two (do not edit)\no\n# E app two\n# B app\nn\n# E app\n"),
    (APP, "n", "# B app two (keep it)\no\n# E app two\n# B app (x)\np\n# E app\n", "# B app two (keep it)\no\n# E app two\n# B app (x)\nn\n# E app\n"),
    (["# B C", "# E C"], "n", "# B C#\no\n# E C#\n", "# B C#\no\n# E C#\n# B C\nn\n# E C\n"),
    (["# B app", "# E"], "n", "# B app,db\no\n# E\n# B app[1]\np\n# E\n", "# B app,db\no\n# E\n# B app[1]\np\n# E\n# B app\nn\n# E\n"),
    // A block that may belong to another state is left alone if the right one exists, and is used
    // if it is empty.
    (APP, "n", "# B app (a)\no\n# E app (a)\n# B app\n# E app\n", "# B app (a)\no\n# E app (a)\n# B app\nn\n# E app\n"),
    (APP, "n", "# B app (a)\n# E app (a)\n", "# B app (a)\nn\n# E app (a)\n"),
    // A marker can be just part of its line.
    (APP, "n", "  # B app by ops\no\n# E app --\n", "  # B app by ops\nn\n# E app --\n"),
    (["B", "E"], "n", "a B : keep\no\nE : too\n", "a B : keep\nn\nE : too\n"),
    (APP, "n", "# Edit outside # B app\nx\n# B app\no\n# E app\n", "# Edit outside # B app\nx\n# B app\nn\n# E app\n"),
    (["# m", "# m end"], "n", "# m\no\n# m end\n", "# m\nn\n# m end\n"),
    (["# m", "# m"], "n", "a\n# m\no\n# m\nb\n", "a\n# m\nn\n# m\nb\n"),
    (APP, "n", "dnl # B app\no\ndnl # E app\n", "dnl # B app\nn\ndnl # E app\n"),
    (["BEGIN app", "END app"], "n", "REM BEGIN app\no\nREM END app\n", "REM BEGIN app\nn\nREM END app\n"),
    (["B app", "E app"], "n", "<!--B app-->\no\n<!--E app-->\n", "<!--B app-->\nn\n<!--E app-->\n"),
    (APP, "n", "# B app (by salt)\no\n# E app (by salt)\n", "# B app (by salt)\nn\n# E app (by salt)\n"),
    (["# B", "# E"], "n", "# B managed by salt, do not edit\no\n# E\n", "# B managed by salt, do not edit\nn\n# E\n"),
    // Content that holds markers.
    (APP, "# B app\nn\n# E app\n", "a\n", "a\n# B app\nn\n# E app\n"),
    (APP, "# B app\nn\n# E app\n", "# B app\n# B app\no\n# E app\n# E app\nb\n", "# B app\nn\n# E app\nb\n"),
    (APP, "# B app two\nn\n# E app two\n", "", "# B app\n# B app two\nn\n# E app two\n# E app\n"),
];

const APP: [&str; 2] = ["# B app", "# E app"];

#[test]
fn a_block_is_distinguished_from_others_and_does_not_grow() {
    let (host, mut states) = (Host::new(""), Vec::new());
    for (row, ([start, end], content, before, _)) in BLOCKS.iter().enumerate() {
        host.0.fleet.write(&format!("work/{row}"), before);
        host.0.fleet.write(&format!("states/{row}"), content);
        states.push(format!(
            "blockreplace: [name: '@/{row}', marker_start: '{start}', marker_end: '{end}', \
             source: salt://{row}, append_if_not_found: True]"
        ));
    }
    for has_changes in [true, false] {
        for (row, result) in host.apply(&states, "").iter().enumerate() {
            assert_eq!(host.0.read(&row.to_string()).unwrap(), BLOCKS[row].3, "{row}: {result:#}");
            assert_eq!(result["result"], true, "{result:#}");
            assert_eq!(result["changes"].get("diff").is_some(), has_changes, "{result:#}");
        }
    }
}

#[test]
fn an_ambiguous_block_is_left_alone() {
    let host = Host::new(
        r"printf '# B app2\no\n# E app2\n' >other; printf '# B app\nx\n' | cat - other >open
          printf '# B app (a)\n# E app\n# B app (b)\n# E app\n' >two",
    );
    let state = |name: &str, content: &str| {
        let markers = "marker_start: '# B app', marker_end: '# E app'";
        format!("blockreplace: [name: '@/{name}', {markers}, content: \"{content}\"]")
    };
    host.assert_all_fail(&[
        (&state("other", "n"), "only as a part of another block's"),
        (&state("open", "n"), "no end"),
        (&state("two", "n"), "several different lines"),
        (&state("other", r"a\n# E app\nb"), "holds one of the markers"),
    ]);
}

#[test]
fn a_block_that_may_belong_to_another_state_is_neither_overwritten_nor_duplicated() {
    let host = Host::new("");
    for ([start, end], text, message) in [
        (APP, "# B app (old)\no\n# E app (old)\n", "cannot tell whether line 1"),
        (APP, "\n# B app by ops\no\n# E app by ops\n", "cannot tell whether line 2"),
        (APP, "# B app*\no\n# E app*\n", "cannot tell"),
        (APP, "# B app-KEEP-\no\n# E app\n", "cannot tell"),
        (["# B app", "# E"], "# B app by ops\no\n# E\n", "cannot tell"),
        (["# B", "# E"], "# B web\no\n# E\n", "cannot tell"),
        (["B", "E"], "# web B\no\n# web E\n", "cannot tell"),
        (APP, "# see # B app below\nx\n# B app (x)\no\n# E app\n", "several different lines"),
        (["# B app", "# E"], "# B app\nx\n# B app2\no\n# E\n", "no end"),
    ] {
        host.0.fleet.write("work/f", text);
        let state = format!(
            "blockreplace: [name: '@/f', marker_start: '{start}', marker_end: '{end}', \
             content: new, append_if_not_found: True]"
        );
        host.assert_all_fail(&[(&state, message)]);
    }
}
