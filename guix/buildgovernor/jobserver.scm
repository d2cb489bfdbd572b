;;; Making a package take its jobs from the agent's jobserver.

(define-module (buildgovernor jobserver)
  #:use-module (guix gexp)
  #:use-module (guix packages)
  #:use-module (guix utils)
  #:export (use-jobserver-phase
            package-with-jobserver))

(define %wrapper
  ;; The build systems pass -j, which turns a jobserver's client off.  A call
  ;; with no count, or with 1, is meant to be serial and stays so.
  "[ -p \"${jobserver#*:}\" ] || exec \"$program\" \"$@\"
previous=
for word; do
  shift
  case $previous$word in
    -j) previous=-j; continue ;;
    -j[2-9] | -j[1-9][0-9]*) export MAKEFLAGS=\"$MAKEFLAGS -j $jobserver\" ;;
    *) set -- \"$@\" $previous \"$word\" ;;
  esac
  previous=
done
exec \"$program\" \"$@\" $previous
")

(define use-jobserver-phase
  #~(lambda _
      (define fifo "/dev/buildgovernor/jobserver")
      (define jobserver (string-append "--jobserver-auth=fifo:" fifo))
      (define directory "/tmp/buildgovernor-jobserver")

      (define (wrap name)
        (let ((program (which name))
              (wrapper (string-append directory "/" name)))
          (when program
            (call-with-output-file wrapper
              (lambda (port)
                (format port "#!~a~%program=~a~%jobserver=~a~%~a"
                        (which "sh") program jobserver #$%wrapper)))
            (chmod wrapper #o755))))

      ;; The wrappers are there with or without the agent, so that an output
      ;; that records where make was is the same on every host.
      (mkdir-p directory)
      (for-each wrap '("make" "ninja"))
      (setenv "PATH" (string-append directory ":" (getenv "PATH")))

      (when (file-exists? fifo)
        (setenv "CARGO_MAKEFLAGS" jobserver)
        ;; On one core, a parallel build would pass the -j 1 of a serial one,
        ;; and could never grow.
        (when (= 1 (parallel-job-count))
          (setenv "NIX_BUILD_CORES" "2")))))

(define (package-with-jobserver original)
  "Return a variant of ORIGINAL whose make, ninja and cargo follow the agent's
jobserver.  This changes its store file name."
  (package
    (inherit original)
    (arguments
     (substitute-keyword-arguments (package-arguments original)
       ((#:phases phases #~%standard-phases)
        #~(modify-phases #$phases
            ;; Before 'configure', where CMake notes which make to run.
            (add-after 'set-paths 'use-jobserver #$use-jobserver-phase)))))))
