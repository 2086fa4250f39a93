package launch

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/observe"
	"github.com/weft/weft/internal/pmi"
)

const (
	envMaxProcs = "GOMAXPROCS"
	// envDefaultMaxProcs repeats a GOMAXPROCS that the launcher chose, so that an inner launcher can tell it from the user's.
	envDefaultMaxProcs = "WEFT_DEFAULT_GOMAXPROCS"
)

// reservedVariables describe a rank's identity in the job. Only the launcher sets them.
var reservedVariables = []string{
	pmi.EnvFD, pmi.EnvRank, pmi.EnvSize, pmi.EnvSocket, pmi.EnvOversubscribed, pmi.EnvLocalRank,
	pmi.EnvLocalSize, envDefaultMaxProcs, bootstrap.EnvSize, observe.MonitorVariable,
}

// outerJobPrefixes start the names of the other variables by which weft or an MPI library would identify a rank of
// an outer job, or reach that job's launcher.
var outerJobPrefixes = []string{
	"WEFT_RANK=", "WEFT_JOINED=", "MPI_LOCALRANKID=", "MPI_LOCALNRANKS=", "OMPI_COMM_WORLD_",
	"PMI_PORT=", "PMI_ID=", "PMI_JOBID=", "PMI_SPAWNED=", "PMI_LOCAL_", "PMI_UNIVERSE_SIZE=",
	"PMIX_RANK=", "PMIX_NAMESPACE=", "PMIX_ID=", "PMIX_SERVER_",
}

// listInheritedVariables returns this process's environment without the variables of an outer job.
func listInheritedVariables() []string {
	isDefaultMaxProcs := os.Getenv(envMaxProcs) == os.Getenv(envDefaultMaxProcs)
	return slices.DeleteFunc(os.Environ(), func(setting string) bool {
		name, _, _ := strings.Cut(setting, "=")
		isPrefix := func(prefix string) bool { return strings.HasPrefix(setting, prefix) }
		return slices.Contains(reservedVariables, name) || slices.ContainsFunc(outerJobPrefixes, isPrefix) ||
			name == envMaxProcs && isDefaultMaxProcs
	})
}

// closeOuterJobSocketsOnExec keeps the job's processes from inheriting the sockets to an outer job's launcher.
func closeOuterJobSocketsOnExec() {
	var descriptors []int
	if fd, err := strconv.Atoi(os.Getenv(pmi.EnvFD)); err == nil && fd > unix.Stderr {
		descriptors = append(descriptors, fd)
	}
	if os.Getenv(observe.MonitorVariable) != "" {
		descriptors = append(descriptors, observe.MonitorDescriptor)
	}
	for _, fd := range descriptors {
		if _, err := pmi.SocketID(fd, fd); err == nil { // otherwise the number has been reused
			unix.CloseOnExec(fd)
		}
	}
}

func validateVariables(settings []string) error {
	for _, setting := range settings {
		name, _, _ := strings.Cut(setting, "=")
		if name == "" {
			return fmt.Errorf("-x %q has no variable name", setting)
		}
		if slices.Contains(reservedVariables, name) {
			return fmt.Errorf("-x cannot set %s, which the launcher sets for each rank", name)
		}
	}
	return nil
}

// listVariables returns the variables that only the ranks of p get.
func (p Program) listVariables() []string {
	if p.Dir == "" {
		return p.Env
	}
	return append([]string{"PWD=" + p.Dir}, p.Env...)
}

// environment holds the variables that the ranks of one program share.
type environment struct {
	settings    []string
	hasMaxProcs bool
}

// newEnvironment merges lists of NAME=VALUE. Later entries take precedence.
func newEnvironment(lists ...[]string) (e environment) {
	variables := map[string]string{}
	for _, setting := range slices.Concat(lists...) {
		name, value, _ := strings.Cut(setting, "=")
		variables[name] = value
	}
	e.hasMaxProcs = variables[envMaxProcs] != ""
	if !e.hasMaxProcs {
		delete(variables, envMaxProcs)
	}
	for name, value := range variables {
		e.settings = append(e.settings, name+"="+value)
	}
	slices.Sort(e.settings)
	return e
}

// listRankVariables returns the environment of one rank.
func (e environment) listRankVariables(defaultMaxProcs int, rankSettings ...string) []string {
	settings := slices.Concat(e.settings, rankSettings)
	if e.hasMaxProcs {
		return settings
	}
	value := strconv.Itoa(defaultMaxProcs)
	return append(settings, envMaxProcs+"="+value, envDefaultMaxProcs+"="+value)
}
