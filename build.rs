//! Sets the soname and, with the `generate` feature, rewrites the two generated files.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Not `rustc-link-arg-cdylib`: cargo passes that on, and would give the Slurm plugin this name too.
    println!("cargo::rustc-link-arg=-Wl,-soname,librollcall.so.0");
    // Our threads' destructors and UCX's log handler point into the library, so it must stay loaded.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    #[cfg(feature = "generate")]
    {
        header();
        ucx_bindings();
    }
}

#[cfg(feature = "generate")]
fn header() {
    for path in ["src/ffi", "cbindgen.toml", "include/rollcall.h"] {
        println!("cargo::rerun-if-changed={path}");
    }
    let config = cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml is valid");
    let header = cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/ffi/mod.rs")
        .generate();
    header
        .expect("the C ABI can be written as a header")
        .write_to_file("include/rollcall.h");
}

#[cfg(feature = "generate")]
fn ucx_bindings() {
    const FILE: &str = "src/transport/ucx/bindings.rs";
    const FUNCTIONS: &str = "ucp_(config_(read|modify|release)|init_version|cleanup|get_version_string|\
        context_print_info|worker_(create|destroy|get_address|release_address|get_efd|arm|progress|flush_nbx|\
        set_am_recv_handler)|ep_create|ep_close_nbx|am_send_nbx|request_(free|check_status))|\
        ucs_status_string";
    const FLAGS: &str = "ucp_(params_field|feature|worker_params_field|ep_params_field|am_handler_param_field|\
        am_cb_flags|am_recv_attr_t|op_attr_t|send_am_flags|ep_close_flags_t|dt_type|dt_iov)";
    println!("cargo::rerun-if-changed={FILE}");
    let bindings = bindgen::builder()
        .header_contents("ucx.h", "#include <ucp/api/ucp.h>")
        .dynamic_library_name("Api")
        .dynamic_link_require_all(true)
        .allowlist_function(FUNCTIONS)
        .allowlist_type(FLAGS)
        .allowlist_var("UCP_API_(MAJOR|MINOR)")
        .blocklist_type("FILE|_IO_.*|__off.*|sockaddr|socklen_t|__socklen_t|sa_family_t")
        .raw_line("use libc::{FILE, sockaddr, socklen_t};")
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false)
        .derive_default(true)
        .wrap_unsafe_ops(true)
        .generate()
        .expect("UCX's headers and libclang are installed")
        .to_string();
    // Writing the same again would make cargo build again.
    if std::fs::read_to_string(FILE).ok().as_ref() != Some(&bindings) {
        std::fs::write(FILE, bindings).expect("the bindings can be written");
    }
}
