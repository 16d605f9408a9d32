//! The `embarcadero` command.

fn main() -> std::process::ExitCode {
    embarcadero::unstable::main()
}
