//! The flags of `read` for several streams and for ranges.

use crate::support::network::ServerWithBrokers;

#[test]
fn read_takes_several_streams_a_prefix_an_end_and_a_direction() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let site = &cluster.site;
    site.run(&["stream", "create", "r/a", "r/b", "x"]).ok();
    for (stream, lines) in [("r/a", "1\n2\n3\n"), ("x", "4\n"), ("r/b", "5\n6\n")] {
        let publish = ["publish", "--stream", stream];
        site.start_with_input(&publish, lines.as_bytes())
            .wait()
            .ok();
    }
    for (flags, expected) in [
        ("--stream r/b --stream x", "456"),
        ("--prefix r/", "12356"),
        ("--prefix r/ --last 3", "356"),
        ("--prefix r/ --reverse -n 3", "653"),
        ("--stream r/a --to 2", "12"),
        ("--stream r/a --to 2 --reverse -n 1", "2"),
        ("--stream r/a --to 2 -f", "12"),
        ("--all --until 2001-01-01T00:00:00Z", ""),
    ] {
        let arguments: Vec<_> = ["read"].into_iter().chain(flags.split(' ')).collect();
        for output in [site.run(&arguments), cluster.run(&arguments)] {
            assert_eq!(output.text().replace('\n', ""), expected, "{flags}");
        }
    }
    let page = ["read", "--prefix", "r/", "--cursor", "c", "-n", "2"];
    for expected in ["1\n2\n", "3\n5\n", "6\n", ""] {
        assert_eq!(cluster.run(&page).text(), expected);
    }
    cluster
        .run(&["cursor", "set", "c", "5", "--prefix", "r/"])
        .ok();
    assert_eq!(cluster.run(&page).text(), "6\n");
    let listed = |prefix| {
        cluster
            .run(&["cursor", "list", "--json", "--prefix", prefix])
            .json()
    };
    assert_eq!((listed("r/").len(), listed("x").len()), (1, 0));

    // A range that ends before the cursor leaves the cursor where it is.
    let resume = ["read", "--stream", "r/a", "--cursor", "c"];
    assert_eq!(site.run(&resume).text(), "1\n2\n3\n");
    assert_eq!(site.run(&[&resume[..], &["--to", "1"]].concat()).text(), "");
    assert_eq!(site.run(&resume).text(), "");
    site.run(&["read", "--from", "6", "--to", "2"])
        .fails(1, &["lies after"]);
    site.run(&["read", "--stream", "x", "--stream", "typo"])
        .fails(1, &["typo"]);
}
