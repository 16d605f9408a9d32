//! Gives the shared library its name. The number changes when a program must be compiled again.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libembarcadero_c.so.1");
}
