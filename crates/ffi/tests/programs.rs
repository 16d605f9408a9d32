//! Installs the library, builds C and C++ programs against it, and runs them against a server.

use std::path::{Path, PathBuf};
use std::process::Command;

use embarcadero_c::emb_status;
use embarcadero_protocol::ErrorCode;
use embarcadero_server::{Broker, Sequencer, Settings};
use embarcadero_test_skip::skip;
use tempfile::TempDir;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const SANITIZERS: &str = "-fsanitize=address,undefined -fno-sanitize-recover=all";
const SHARED: &str = "$(pkg-config --libs embarcadero) -Wl,-rpath,$PWD/lib";
const STATIC: &str = "-Wl,-Bstatic -lembarcadero_c -Wl,-Bdynamic,--as-needed \
                      $(pkg-config --static --libs embarcadero)";

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// A program that has been built in a directory where the library is installed.
struct Program(TempDir);

impl Program {
    fn build(compiler: &str, source: &str, libraries: &str) -> Option<Self> {
        let prefix = tempfile::tempdir().unwrap();
        let shell = |line: &str| {
            let mut command = Command::new("sh");
            command
                .args(["-c", line])
                .current_dir(&prefix)
                .env("CRATE", CRATE)
                .env("PKG_CONFIG_PATH", prefix.path().join("lib/pkgconfig"));
            command
        };
        let probe =
            format!("pkg-config --version && echo 'int main() {{}}' | c++ {SANITIZERS} -x c++ -");
        if !shell(&probe).output().unwrap().status.success() {
            skip(
                "c-tools",
                "install pkg-config, and a C++ compiler with AddressSanitizer",
            );
            return None;
        }
        // Cargo puts the libraries beside this test's own program.
        let built = PathBuf::from(std::env::current_exe().unwrap().parent().unwrap());
        output_of(
            Command::new(format!("{CRATE}/install.sh"))
                .arg(prefix.path())
                .arg(built),
        );
        output_of(&mut shell(&format!(
            "{compiler} -g -Wall -Wextra -Wpedantic -Werror -o program \"$CRATE/{source}\" \
             $(pkg-config --cflags embarcadero) {libraries}"
        )));
        Some(Self(prefix))
    }

    /// Runs the program against a new log. `DIR` and `ADDRESS` in the arguments stand for its own.
    fn run(&self, arguments: &[&str]) -> String {
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings::default().with("region.size", "16MiB").unwrap();
        let server = Sequencer::start(&dir, &settings).unwrap();
        let broker = Broker::start(&server.log(), "127.0.0.1:0", &settings).unwrap();
        let mut command = Command::new("timeout");
        command.arg("90").arg(self.0.path().join("program"));
        for &argument in arguments {
            match argument {
                "DIR" => command.arg(dir.path()),
                "ADDRESS" => command.arg(broker.address().to_string()),
                _ => command.arg(argument),
            };
        }
        output_of(&mut command)
    }
}

#[test]
fn header_is_what_cbindgen_makes_of_the_source() {
    let root = Path::new(CRATE);
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap())
        .with_src(root.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    let path = root.join("include/embarcadero.h");
    if std::env::var_os("EMBARCADERO_WRITE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(
        std::fs::read(path).unwrap() == generated,
        "src/lib.rs says how to update the header"
    );
}

#[test]
fn every_error_code_has_a_status_of_its_name() {
    for &code in ErrorCode::ALL {
        assert_eq!(
            format!("{:?}", emb_status::from(code)),
            format!("EMB_{code}")
        );
    }
}

#[test]
fn c_example_runs_under_the_sanitizers() {
    let compiler = format!("cc -std=c11 {SANITIZERS}");
    if let Some(program) = Program::build(&compiler, "examples/orders.c", SHARED) {
        assert_eq!(
            program.run(&["DIR"]),
            "appended as #3\nknown as #3\n#1 buy 100 ACME\n#2 sell 40 ACME\n#3 buy 7 GLOBEX\n"
        );
    }
}

#[test]
fn cpp_example_runs_under_the_sanitizers() {
    let compiler = format!("c++ -std=c++17 {SANITIZERS}");
    if let Some(program) = Program::build(&compiler, "examples/event_loop.cpp", SHARED) {
        assert_eq!(
            program.run(&["ADDRESS"]),
            "done: price ACME\ndone: price GLOBEX\ndone: price INITECH\n"
        );
    }
}

#[test]
fn shared_and_static_libraries_keep_their_promises_on_both_transports() {
    let with_sanitizers = format!("cc -std=c11 {SANITIZERS}");
    for (compiler, libraries) in [(&*with_sanitizers, SHARED), ("cc -std=c11", STATIC)] {
        if let Some(program) = Program::build(compiler, "tests/behaviour.c", libraries) {
            program.run(&["attach", "DIR"]);
            program.run(&["connect", "ADDRESS"]);
        }
    }
}
