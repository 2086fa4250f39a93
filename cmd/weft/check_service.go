package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft/weft"
	"github.com/weft/weft/internal/bootstrap"
	"github.com/weft/weft/internal/check"
)

// serviceFlags run "weft check" between a server and a client, in place of a job.
type serviceFlags struct{ listen, dial string }

func (f *serviceFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.listen, "listen", "", "run with the one client that connects to `ADDRESS`, such as :7000")
	cmd.Flags().StringVar(&f.dial, "dial", "", "run with the server at `ADDRESS`, such as node01:7000")
	cmd.MarkFlagsMutuallyExclusive("listen", "dial", "ranks")
}

func (f *serviceFlags) requested() bool { return f.listen != "" || f.dial != "" }

// run runs the checks. The other end must have been given the same arguments.
func (f *serviceFlags) run(cmd *cobra.Command, transport string, config check.Config, arguments []string) error {
	secret, err := bootstrap.ReadUserSecret()
	if err == nil && secret == nil {
		err = errors.New("--listen and --dial need the same WEFT_SECRET or WEFT_SECRET_FILE at both ends")
	}
	if err != nil {
		return usageError{err}
	}
	endpoint, err := weft.Open(append(listCheckOptions(transport), weft.WithSecret(secret))...)
	if err != nil {
		return err
	}
	ctx := cmd.Context()
	team, err := f.connect(ctx, endpoint, cmd.ErrOrStderr())
	if err == nil {
		err = compareArguments(ctx, team, arguments)
	}
	if err == nil {
		err = runChecks(ctx, team, config, cmd.OutOrStdout())
	}
	if err == nil && f.dial != "" {
		fmt.Fprintln(cmd.OutOrStdout(), "passed")
	}
	return cmp.Or(err, endpoint.Close(ctx))
}

func (f *serviceFlags) connect(ctx context.Context, endpoint *weft.Endpoint, log io.Writer) (*weft.Team, error) {
	if f.dial != "" {
		return endpoint.Dial(ctx, f.dial)
	}
	listener, err := endpoint.Listen(f.listen)
	if err != nil {
		return nil, err
	}
	fmt.Fprintln(log, "listening at", listener.Addr())
	team, err := listener.Accept(ctx)
	return team, cmp.Or(err, listener.Close())
}

// compareArguments fails unless the two ends have the same arguments, but for the seed, which is the server's.
func compareArguments(ctx context.Context, team *weft.Team, arguments []string) error {
	isSeed := func(argument string) bool { return strings.HasPrefix(argument, "--seed=") }
	peer, own := team.Peer(1-team.Rank()), strings.Join(slices.DeleteFunc(arguments, isSeed), " ")
	if err := weft.Send(ctx, peer, 0, []byte(own)); err != nil {
		return err
	}
	other, _, err := weft.RecvAppend[byte](ctx, peer, 0, nil)
	if err == nil && string(other) != own {
		return usageError{fmt.Errorf("this end runs %q, but the other runs %q", own, other)}
	}
	return err
}
