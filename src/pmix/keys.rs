//! The keys that we read or write, under OpenPMIx's names without `PMIX_`.

/// Every key that the standard reserves begins with this.
pub const RESERVED_PREFIX: &str = "pmix";
/// Every key that the standard defines begins with this.
pub const ATTRIBUTE_PREFIX: &str = "pmix.";
/// Every action of `PMIx_Job_control` but clean-up begins with this.
pub const JOB_CTRL_PREFIX: &str = "pmix.jctrl.";

// A namespace
pub const JOBID: &str = "pmix.jobid";
pub const JOB_SIZE: &str = "pmix.job.size";
pub const JOB_NUM_APPS: &str = "pmix.job.napps";
pub const MAX_PROCS: &str = "pmix.max.size";
pub const UNIV_SIZE: &str = "pmix.univ.size";
pub const NUM_NODES: &str = "pmix.num.nodes";
pub const NODE_LIST: &str = "pmix.nlist";
pub const ANL_MAP: &str = "pmix.anlmap";
pub const NPROC_OFFSET: &str = "pmix.offset";
pub const SPAWNED: &str = "pmix.spawned";
pub const PARENT_ID: &str = "pmix.parent";
pub const TMPDIR: &str = "pmix.tmpdir";
pub const NSDIR: &str = "pmix.nsdir";
pub const TDIR_RMCLEAN: &str = "pmix.tdir.rmclean";
pub const HWLOC_XML_V2: &str = "pmix.hwlocxml2";

// A program of a namespace
pub const APP_INFO_ARRAY: &str = "pmix.app.arr";
pub const APPNUM: &str = "pmix.appnum";
pub const APP_SIZE: &str = "pmix.app.size";
pub const APPLDR: &str = "pmix.aldr";
pub const APP_ARGV: &str = "pmix.app.argv";
pub const WDIR: &str = "pmix.wdir";

// A node
pub const NODE_INFO_ARRAY: &str = "pmix.node.arr";
pub const HOSTNAME: &str = "pmix.hname";
pub const NODEID: &str = "pmix.nodeid";
pub const LOCAL_PEERS: &str = "pmix.lpeers";
pub const LOCAL_PROCS: &str = "pmix.lprocs";
pub const LOCALLDR: &str = "pmix.lldr";
pub const LOCAL_SIZE: &str = "pmix.local.size";
pub const NODE_SIZE: &str = "pmix.node.size";
pub const NODE_OVERSUBSCRIBED: &str = "pmix.ndosub";

// A rank
pub const PROC_BLOB: &str = "pmix.pblob";
pub const PROCID: &str = "pmix.procid";
pub const RANK: &str = "pmix.rank";
pub const GLOBAL_RANK: &str = "pmix.grank";
pub const APP_RANK: &str = "pmix.apprank";
pub const LOCAL_RANK: &str = "pmix.lrank";
pub const NODE_RANK: &str = "pmix.nrank";
pub const LOCALITY_STRING: &str = "pmix.locstr";
pub const CPUSET: &str = "pmix.cpuset";

// Put, get, fence and publish
pub const QUALIFIED_VALUE: &str = "pmix.qual.val";
pub const COLLECT_DATA: &str = "pmix.collect";
pub const TIMEOUT: &str = "pmix.timeout";
pub const IMMEDIATE: &str = "pmix.immediate";
pub const GET_REFRESH_CACHE: &str = "pmix.get.refresh";
pub const WAIT: &str = "pmix.wait";
pub const PERSISTENCE: &str = "pmix.persist";

// Events
pub const EVENT_AFFECTED_PROC: &str = "pmix.evproc";
pub const EVENT_CUSTOM_RANGE: &str = "pmix.evrange";
pub const EVENT_NON_DEFAULT: &str = "pmix.evnondef";
pub const EVENT_DO_NOT_CACHE: &str = "pmix.evnocache";

// Groups
pub const GROUP_ASSIGN_CONTEXT_ID: &str = "pmix.grp.actxid";
pub const GROUP_CONTEXT_ID: &str = "pmix.grp.ctxid";
pub const GROUP_INFO: &str = "pmix.grp.info";
pub const GROUP_BOOTSTRAP: &str = "pmix.grp.btstrp";
pub const GROUP_ADD_MEMBERS: &str = "pmix.grp.add";
pub const GROUP_FINAL_MEMBERSHIP_ORDER: &str = "pmix.grp.finord";

// Queries
pub const QUERY_NAMESPACES: &str = "pmix.qry.ns";
pub const QUERY_NUM_PSETS: &str = "pmix.qry.psetnum";
pub const QUERY_PSET_NAMES: &str = "pmix.qry.psets";

// Logging
pub const LOG_STDERR: &str = "pmix.log.stderr";
pub const LOG_STDOUT: &str = "pmix.log.stdout";
pub const LOG_ONCE: &str = "pmix.log.once";
pub const LOG_AGG: &str = "pmix.log.agg";
pub const LOG_KEY: &str = "pmix.log.key";
pub const LOG_VAL: &str = "pmix.log.val";

// Job control
pub const JOB_CTRL_ID: &str = "pmix.jctrl.id";
pub const REGISTER_CLEANUP: &str = "pmix.reg.cleanup";
pub const REGISTER_CLEANUP_DIR: &str = "pmix.reg.cleanupdir";
pub const CLEANUP_RECURSIVE: &str = "pmix.clnup.recurse";
pub const CLEANUP_EMPTY: &str = "pmix.clnup.empty";
pub const CLEANUP_LEAVE_TOPDIR: &str = "pmix.clnup.lvtop";
pub const CLEANUP_IGNORE: &str = "pmix.clnup.ignore";

// Spawn
pub const HOST: &str = "pmix.host";
pub const HOSTFILE: &str = "pmix.hostfile";
pub const ADD_HOST: &str = "pmix.addhost";
pub const ADD_HOSTFILE: &str = "pmix.addhostfile";
pub const PREFIX: &str = "pmix.prefix";
pub const MAPBY: &str = "pmix.mapby";
pub const PPR: &str = "pmix.ppr";
pub const RANKBY: &str = "pmix.rankby";
pub const BINDTO: &str = "pmix.bindto";
pub const STDIN_TGT: &str = "pmix.stdin";
pub const NON_PMI: &str = "pmix.nonpmi";
pub const SET_ENVAR: &str = "pmix.envar.set";
pub const ADD_ENVAR: &str = "pmix.envar.add";

// Spawn, and not served
pub const UNSET_ENVAR: &str = "pmix.envar.unset";
pub const PREPEND_ENVAR: &str = "pmix.envar.prepnd";
pub const APPEND_ENVAR: &str = "pmix.envar.appnd";
pub const FIRST_ENVAR: &str = "pmix.envar.first";
pub const MAPPER: &str = "pmix.mapper";
pub const CPUS_PER_PROC: &str = "pmix.cpuperproc";
pub const CPU_LIST: &str = "pmix.cpulist";
pub const NO_PROCS_ON_HEAD: &str = "pmix.nolocal";
pub const COLOCATE_PROCS: &str = "pmix.colproc";
pub const COSPAWN_APP: &str = "pmix.cospawn";
pub const PRELOAD_BIN: &str = "pmix.preloadbin";
pub const PRELOAD_FILES: &str = "pmix.preloadfiles";
pub const SET_SESSION_CWD: &str = "pmix.ssncwd";
pub const INDEX_ARGV: &str = "pmix.indxargv";
pub const FORKEXEC_AGENT: &str = "pmix.fe.agnt";
pub const RUNTIME_OPTIONS: &str = "pmix.runopt";
pub const DO_NOT_LAUNCH: &str = "pmix.dnl";
pub const JOB_TIMEOUT: &str = "pmix.job.time";
pub const JOB_RECOVERABLE: &str = "pmix.recover";
pub const JOB_CONTINUOUS: &str = "pmix.continuous";
pub const MAX_RESTARTS: &str = "pmix.maxrestarts";
pub const NOTIFY_COMPLETION: &str = "pmix.notecomp";
pub const NOTIFY_JOB_EVENTS: &str = "pmix.note.jev";
pub const NOTIFY_PROC_TERMINATION: &str = "pmix.noteproc";
pub const NOTIFY_PROC_ABNORMAL_TERMINATION: &str = "pmix.noteabproc";
pub const FWD_STDIN: &str = "pmix.fwd.stdin";
pub const SPAWN_PTY: &str = "pmix.spawn.pty";
pub const OUTPUT_TO_FILE: &str = "pmix.outfile";
pub const OUTPUT_TO_DIRECTORY: &str = "pmix.outdir";
pub const IOF_OUTPUT_TO_FILE: &str = "pmix.iof.file";
pub const IOF_OUTPUT_TO_DIRECTORY: &str = "pmix.iof.dir";
pub const DEBUGGER_DAEMONS: &str = "pmix.debugger";
pub const DEBUG_STOP_ON_EXEC: &str = "pmix.dbg.exec";
pub const DEBUG_STOP_IN_INIT: &str = "pmix.dbg.init";
pub const DEBUG_STOP_IN_APP: &str = "pmix.dbg.notify";

// Open MPI 5's own, for `ompi_np` and `ompi_first_rank` in `MPI_INFO_ENV`
pub const OMPI_APP_SIZES: &str = "OMPI_APP_SIZES";
pub const OMPI_FIRST_RANKS: &str = "OMPI_FIRST_RANKS";
