;;; The service's configuration records, and the file that they become.

(define-module (buildgovernor configuration)
  #:use-module (buildgovernor distcc)
  #:use-module (buildgovernor package)
  #:use-module (buildgovernor toml)
  #:use-module (gnu services configuration)
  #:use-module (guix diagnostics)
  #:use-module (guix gexp)
  #:use-module (guix i18n)
  #:use-module (guix records)
  #:use-module (ice-9 match)
  #:use-module (ice-9 regex)
  #:use-module (srfi srfi-1)
  #:use-module (srfi srfi-26)
  #:use-module (srfi srfi-34)
  #:export (buildgovernor-device
            buildgovernor-device?

            buildgovernor-rule
            buildgovernor-rule?

            buildgovernor-allowance
            buildgovernor-allowance?

            buildgovernor-configuration
            buildgovernor-configuration?
            buildgovernor-configuration-buildgovernor
            buildgovernor-configuration-daemon-users
            buildgovernor-configuration-distcc
            buildgovernor-configuration-group
            buildgovernor-configuration-log-file

            buildgovernor-configuration->toml
            buildgovernor-configuration-file
            buildgovernor-fragment-files))

(define (feature? value)
  ;; Only the shape: 'buildgovernor check-config' has the last word.
  (and (string? value)
       (string-match "^[[:alnum:]_.+-]+([:=]0*[1-9][0-9]*[[:alpha:]]*)?$"
                     value)
       #t))

(define (absolute-file? value)
  (and (string? value) (absolute-file-name? value)))

(define list-of-features? (list-of feature?))
(define list-of-absolute-files? (list-of absolute-file?))
(define list-of-units? (list-of list-of-absolute-files?))

(define (vendors? value)
  (or (boolean? value)
      ((list-of (cut memq <> '(amd intel nvidia))) value)))

(define (distcc-or-false? value)
  (or (not value) (buildgovernor-distcc? value)))

(define (stopped-policy? value)
  (memq value '(open closed)))

(define fragments?
  (list-of (match-lambda
             (((? string? name) (? file-like?))
              (string-match "^[[:alnum:]][[:alnum:]_.+-]*$" name))
             (_ #f))))

(define-maybe/no-serialization boolean)
(define-maybe/no-serialization integer)
(define-maybe/no-serialization string)
(define-maybe/no-serialization feature)
(define-maybe/no-serialization absolute-file)
(define-maybe/no-serialization list-of-features)

(define-configuration/no-serialization buildgovernor-device
  (name
   feature
   "The feature by which builds ask for the device, such as @code{\"gpu\"}.")
  (units
   (list-of-units '())
   "A list of device nodes for each unit.  A build that holds a unit has it to
itself.")
  (shared
   (list-of-absolute-files '())
   "Nodes that every holder gets.")
  (proxy
   maybe-absolute-file
   "A node whose open handles are counted.  Their number goes in
@code{features}.")
  (paths
   (list-of-absolute-files '())
   "Further files that holders may read, such as a driver's libraries.")
  (discover
   (vendors #f)
   "Whether to make a unit of each GPU in the host, or a list of the vendors to
look for: @code{amd}, @code{intel} and @code{nvidia}."))

(define-configuration/no-serialization buildgovernor-rule
  (name
   maybe-string
   "Matches the derivation's name, version included.  @samp{*} and @samp{?} are
wildcards.")
  (feature
   maybe-feature
   "Matches the builds that require this feature.")
  (needs
   (list-of-features '())
   "What a matching build is guaranteed, and capped at.")
  (priority
   maybe-integer
   "From -100 to 100.  Each point counts as ten minutes in line.")
  (restart?
   maybe-boolean
   "Whether a matching build may be restarted when memory runs out."))

(define-configuration/no-serialization buildgovernor-allowance
  (name
   string
   "The user or the group.  The user @code{\"*\"} fills in what a user's own
record leaves out, and does not limit root.")
  (limit
   maybe-list-of-features
   "The most that their builds may hold together, estimates included.")
  (max-builds
   maybe-integer
   "The most builds that they may run at once.")
  (weight
   maybe-integer
   "From 1 to 10.  It multiplies their turns in line, and their share of busy
cores."))

(define list-of-allowances? (list-of buildgovernor-allowance?))
(define list-of-devices? (list-of buildgovernor-device?))
(define list-of-rules? (list-of buildgovernor-rule?))

(define-configuration/no-serialization buildgovernor-configuration
  (buildgovernor
   (file-like buildgovernor)
   "The buildgovernor package.")
  (features
   (list-of-features '())
   "What this host offers, such as @code{'(\"mem=32\" \"kvm=4\")}.  @code{cpu}
and @code{mem} default to what it has, less a reserve of memory.")
  (devices
   (list-of-devices '())
   "The @code{buildgovernor-device} records of the devices that a build must ask
for.")
  (rules
   (list-of-rules '())
   "The @code{buildgovernor-rule} records by which this host assigns needs to
builds, which leaves their store file names alone.")
  (users
   (list-of-allowances '())
   "A @code{buildgovernor-allowance} record for each user who has limits or a
weight.")
  (unix-groups
   (list-of-allowances '())
   "The same for groups.  A limit is for all members together.")
  (fragments
   (fragments '())
   "Files for @file{/etc/buildgovernor/config.d}, as two-element lists of a name
without @file{.toml} and a file-like object.  They are laid over the other
fields in the order of their names.")
  (group
   (string "buildgovernor")
   "The group whose members may acquire resources, with @command{buildgovernor
run} or over D-Bus.  They are trusted with the whole offer.  Building through
the daemon needs no membership.")
  (daemon-users
   (list-of-strings '())
   "The users, besides root, whose sandboxes are taken to be builds.")
  (distcc
   (distcc-or-false #f)
   "A @code{buildgovernor-distcc} record, to run a @command{distccd} whose every
compile takes a grant.")
  (cgroup
   (absolute-file "/")
   "An existing control group, below @file{/sys/fs/cgroup}, in which the agent
makes its subtree @file{buildgovernor}.")
  (when-stopped
   (stopped-policy 'open)
   "Whether new builds may start while the agent is stopped: @code{'open} or
@code{'closed}.")
  (log-file
   (absolute-file "/var/log/buildgovernor.log")
   "Where the agent's messages go.")
  (extra-settings
   (toml-table '())
   "Further keys of the configuration file, as an association list such as
@code{'((memory_reserve . \"4G\"))}.  Write arrays as vectors."))

(define (drop-unset table)
  (remove (match-lambda
            ((_ . value)
             (or (not (maybe-value-set? value))
                 (member value '(#f () #())))))
          table))

(define (drop-unspecified table)
  ;; For keys whose false or empty value says something.
  (filter (compose maybe-value-set? cdr) table))

(define (device->entry device)
  (match-record device <buildgovernor-device>
      (name units shared proxy paths discover)
    (when (and (null? units) (null? shared)
               (not (maybe-value-set? proxy)) (not discover))
      (raise (formatted-message
              (G_ "buildgovernor device '~a' has no node: \
set 'units', 'shared', 'proxy' or 'discover'")
              name)))
    (cons name
          (drop-unset
           `((units . ,(list->vector (map list->vector units)))
             (shared . ,(list->vector shared))
             (proxy . ,proxy)
             (paths . ,(list->vector paths))
             (discover . ,(if (list? discover)
                              (list->vector (map symbol->string discover))
                              discover)))))))

(define (rule->table rule)
  (match-record rule <buildgovernor-rule> (name feature needs priority restart?)
    (unless (or (maybe-value-set? name) (maybe-value-set? feature))
      (raise (formatted-message
              (G_ "the buildgovernor rule that needs ~s \
has no 'name' or 'feature' to match")
              needs)))
    (append (drop-unset `((name . ,name)
                          (feature . ,feature)
                          (needs . ,(list->vector needs))
                          (priority . ,priority)))
            (drop-unspecified `((restart . ,restart?))))))

(define (allowance->entry allowance)
  (match-record allowance <buildgovernor-allowance>
      (name limit max-builds weight)
    (cons name
          (drop-unspecified
           `((limit . ,(if (list? limit) (list->vector limit) limit))
             (max_builds . ,max-builds)
             (weight . ,weight))))))

(define (buildgovernor-configuration->toml config)
  "Return the text of the agent's configuration file for CONFIG."
  (match-record config <buildgovernor-configuration>
      (features devices rules users unix-groups group daemon-users distcc cgroup
                when-stopped extra-settings)
    (define from-fields
      `((features . ,(list->vector features))
        (devices . ,(map device->entry devices))
        (rule . ,(list->vector (map rule->table rules)))
        (users . ,(map allowance->entry users))
        (unix_groups . ,(map allowance->entry unix-groups))
        (acquire_group . ,group)
        (acquire_users . ,(if distcc (vector %distcc-user) #()))
        (daemon_users . ,(list->vector (delete-duplicates daemon-users)))
        (cgroup . ,cgroup)
        (when_stopped . ,(symbol->string when-stopped))))

    (for-each (match-lambda
                ((key . _)
                 (when (assq (if (string? key) (string->symbol key) key)
                             from-fields)
                   (raise (formatted-message
                           (G_ "'~a' has a field of its own in \
buildgovernor-configuration; take it out of 'extra-settings'")
                           key)))))
              extra-settings)
    (table->toml (append (drop-unset from-fields) extra-settings))))

(define (buildgovernor-fragment-files config)
  "Return each fragment of CONFIG as a list of its name, relative to the
configuration file, and its file-like object."
  (map (match-lambda
         ((name file) (list (string-append "config.d/" name ".toml") file)))
       (buildgovernor-configuration-fragments config)))

(define (buildgovernor-configuration-file config)
  "Return the agent's configuration file for CONFIG.  It fails to build if the
agent would refuse it, together with the fragments."
  (let ((file (plain-file "buildgovernor-unchecked.toml"
                          (buildgovernor-configuration->toml config)))
        (package (buildgovernor-configuration-buildgovernor config)))
    (computed-file
     "buildgovernor.toml"
     #~(let ((directory (mkdtemp (string-append (or (getenv "TMPDIR") "/tmp")
                                                "/buildgovernor-XXXXXX"))))
         (define (inside name) (string-append directory "/" name))

         (mkdir (inside "config.d"))
         (for-each (lambda (entry) (symlink (cadr entry) (inside (car entry))))
                   '(("config.toml" #$file)
                     #$@(buildgovernor-fragment-files config)))
         (if (zero? (system* #+(file-append package "/bin/buildgovernor")
                             "check-config" (inside "config.toml")))
             (copy-file #$file #$output)
             (exit 1))))))
