;;; The package, built from the checkout that holds this file.

(define-module (buildgovernor package)
  #:use-module (gnu packages pkg-config)
  #:use-module (gnu packages sqlite)
  #:use-module (guix build-system cargo)
  #:use-module (guix gexp)
  #:use-module ((guix licenses) #:prefix license:)
  #:use-module (guix packages)
  #:use-module (guix utils)
  #:use-module (ice-9 rdelim)
  #:use-module (ice-9 regex)
  #:autoload (guix import crate) (cargo-inputs-from-lockfile))

(define %checkout
  ;; In a channel this file is reached through symbolic links.
  (canonicalize-path (string-append (current-source-directory) "/../..")))

(define (checkout-file name)
  (string-append %checkout "/" name))

(define (crate-version)
  "Return the workspace's version, which is the first that Cargo.toml gives."
  (call-with-input-file (checkout-file "Cargo.toml")
    (lambda (port)
      (let loop ()
        (let ((found (string-match "^version = \"(.+)\"" (read-line port))))
          (if found (match:substring found 1) (loop)))))))

(define (source-file? file stat)
  (not (member file (map checkout-file '(".git" "target")))))

(define-public buildgovernor
  (package
    (name "buildgovernor")
    (version (crate-version))
    (source (local-file (assume-valid-file-name %checkout)
                        "buildgovernor-checkout"
                        #:recursive? #t
                        #:select? source-file?))
    (build-system cargo-build-system)
    (arguments
     (list
      #:install-source? #f
      ;; Every crate's unit tests. The others need cgroups, FUSE or QEMU.
      #:cargo-test-flags ''("--workspace" "--lib")
      #:phases
      #~(modify-phases %standard-phases
          (add-after 'install 'install-generated-files
            ;; Man pages, shell completions and the D-Bus policy.
            (lambda _
              (invoke (string-append #$output "/bin/buildgovernor")
                      "generate" #$output))))))
    ;; The build system makes crates link the system's libraries, not their own.
    (native-inputs (list pkg-config))
    (inputs
     (cons sqlite (cargo-inputs-from-lockfile (checkout-file "Cargo.lock"))))
    (supported-systems '("aarch64-linux" "x86_64-linux"))
    (home-page #f)
    (synopsis "Resource agent for Guix and Nix build hosts")
    (description
     "Buildgovernor admits, confines and reports builds by what they need.  A
build waits until its processors, memory and devices are free, and is then held
to them by a control group.  Every wait and kill is explained in the build's own
log.  It works with an unmodified @command{guix-daemon}.")
    (license license:expat)))
