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
    // A marker may still be a part of its line.
    (APP, "n", "  # B app by ops\no\n# E app --\n", "  # B app by ops\nn\n# E app --\n"),
    (["B", "E"], "n", "a B : keep\no\nE : too\n", "a B : keep\nn\nE : too\n"),
    (APP, "n", "# Edit outside # B app\nx\n# B app\no\n# E app\n", "# Edit outside # B app\nx\n# B app\nn\n# E app\n"),
    (["# m", "# m end"], "n", "# m\no\n# m end\n", "# m\nn\n# m end\n"),
    (["# m", "# m"], "n", "a\n# m\no\n# m\nb\n", "a\n# m\nn\n# m\nb\n"),
    // Content that holds markers.
    (APP, "# B app\nn\n# E app\n", "a\n", "a\n# B app\nn\n# E app\n"),
    (APP, "# B app\nn\n# E app\n", "# B app\n# B app\no\n# E app\n# E app\nb\n", "# B app\nn\n# E app\nb\n"),
    (APP, "# B app two\nn\n# E app two\n", "", "# B app\n# B app two\nn\n# E app two\n# E app\n"),
];

const APP: [&str; 2] = ["# B app", "# E app"];

#[test]
fn a_block_is_told_from_others_and_does_not_grow() {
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
fn a_block_that_is_in_doubt_is_left_alone() {
    let host = Host::new(
        r"printf '# B app2\no\n# E app2\n' >other; printf '# B app\nx\n' | cat - other >open
          printf '# B app (a)\n# E app\n# B app (b)\n# E app\n' >two",
    );
    let state = |name: &str, content: &str| {
        let markers = "marker_start: '# B app', marker_end: '# E app'";
        format!("blockreplace: [name: '@/{name}', {markers}, content: \"{content}\"]")
    };
    host.refuses(&[
        (&state("other", "n"), "only as a part of another block's"),
        (&state("open", "n"), "no end"),
        (&state("two", "n"), "several different lines"),
        (&state("other", r"a\n# E app\nb"), "holds one of the markers"),
    ]);
}
