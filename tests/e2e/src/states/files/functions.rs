//! The `file.*` functions that search and inspect, and the `cp.*` functions.

use serde_json::{Value, json};

use super::Host;

const SETUP: &str = r"mkdir -p d/s d/e; printf 'a=1\n#b=2\n' >d/a.conf; truncate -s 2k d/s/B.conf;
    touch -d 2020-01-01 d/.old; ln -s s d/l; printf -- '-x\n' >d/s/dash";

fn call(host: &Host, call: &str) -> Value {
    let call = host.expand_paths(&format!("--out=json {call}"));
    host.0.call(&Vec::from_iter(call.split(' '))).json()["local"].take()
}

#[test]
fn the_functions_find_inspect_and_copy_files() {
    let host = Host::new(SETUP);
    for (function, answer) in [
        ("file.find @/d name=*.conf", json!(["@/d/a.conf", "@/d/s/B.conf"])),
        ("file.find @/d/ mindepth=1 maxdepth=1 type=d print=name", json!(["e", "l", "s"])),
        ("file.find @/*/* maxdepth=0 type=f print=name,size", json!([["a.conf", 9]])),
        ("file.find @/d iname=b.* size=+1k", json!(["@/d/s/B.conf"])),
        ("file.find @/d grep=b=2", json!(["@/d/a.conf"])),
        ("file.find @/d mtime=+1w2d delete=f test=True", json!(["@/d/.old"])),
        ("file.find @/d mtime=1w delete=f", json!(["@/d/.old"])),
        ("file.path_exists_glob @/d/.o*", json!(false)),
        ("file.replace @/d/a.conf ^a x search_only=True", json!(true)),
        ("file.contains_regex @/d/a.conf ^b lchar=#", json!(true)),
        (
            "file.uncomment @/d/a.conf ^b backup=False",
            json!("--- \n+++ \n@@ -1,2 +1,2 @@\n a=1\n-#b=2\n+b=2\n"),
        ),
        ("file.comment @/d/a.conf ^c", json!(false)),
        ("file.seek_read @/d/a.conf 3 4", json!("b=2")),
        ("file.truncate @/d/a.conf 0", json!(null)),
        ("file.check_hash @/d/a.conf md5:d41d8cd98f00b204e9800998ecf8427e", json!(true)),
        ("file.link @/d/s/B.conf @/d/hard", json!(true)),
        ("file.is_hardlink @/d/hard", json!(true)),
        ("file.diskusage @/d", json!(2051)),
        (
            "file.move @/d/hard @/d/e",
            json!({"result": true, "comment": "'@/d/hard' moved to '@/d/e'"}),
        ),
        ("file.rmdir @/d/e", json!(false)),
        ("file.access @/d/e/hard r", json!(true)),
        ("file.uid_to_user 0", json!("root")),
        ("file.group_to_gid no-such-group", json!("")),
        (
            "file.get_diff salt://tree/a @/d/s/dash",
            json!("--- salt://tree/a\n+++ @/d/s/dash\n@@ -1 +1 @@\n-A\n+-x\n"),
        ),
        ("cp.get_template salt://t.j2 @/t v=5", json!("@/t")),
        ("cp.get_file_str @/t", json!("v=5\n")),
        ("cp.get_file_str @/none", json!(false)),
        ("cp.get_file salt://tree/{{'a'}} @/{{saltenv}} template=jinja gzip=5", json!("@/base")),
        ("cp.hash_file salt://none", json!("")),
        ("cp.is_cached salt://tree/s/b", json!("")),
    ] {
        let found = call(&host, function).to_string();
        assert_eq!(found, host.expand_paths(&answer.to_string()), "{function}");
    }
    let cached = call(&host, "cp.cache_dir salt://tree exclude_pat=*/a");
    assert_eq!(cached, json!([call(&host, "cp.is_cached salt://tree/s/b")]));
    assert_eq!(call(&host, "file.grep @/d/s/da* -- -X -i")["stdout"], "-x");
    assert!(call(&host, "file.find @/d mtime=soon").as_str().unwrap().contains("`mtime`"));
}

#[test]
fn a_check_does_not_let_find_delete() {
    let host = Host::new(SETUP);
    host.0.set_files(&[("s.sls", "{% do salt['file.find']('@ROOT@/d', delete='f') %}")]);
    assert_eq!(call(&host, "state.check")["not_run"], json!(["file.find"]));
    assert!(host.0.read("d/a.conf").is_some());
}
